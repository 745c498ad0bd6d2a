"""The import path of DeepEP's hybrid-ep branch."""

from deep_ep.buffers._dense import indices_to_map
from deep_ep.buffers.hybrid import HybridEPBuffer

__all__ = ["HybridEPBuffer", "indices_to_map"]
