"""The buffer of DeepEP V2."""

from deep_ep.buffers._handle import EPHandle
from deep_ep.buffers._v2 import V2
from ferry_ep._rank import collective
from ferry_ep._untraced import untraced

__all__ = ["EPHandle", "ElasticBuffer"]


@untraced
class ElasticBuffer(V2):
    """One rank's handle to a group. A call whose host waits for counts may have any size."""

    dispatch = collective(V2.dispatch)
    combine = collective(V2.combine)
