"""The buffer of DeepEP V2."""

from deep_ep.buffers._handle import EPHandle
from deep_ep.buffers._v2 import V2
from ferry_ep._rank import collective

__all__ = ["EPHandle", "ElasticBuffer"]


class ElasticBuffer(V2):
    """One rank's handle to a group. A call of any size fits, whatever sizes it is made with."""

    dispatch = collective(V2.dispatch)
    combine = collective(V2.combine)
