"""DeepEP's native module, as its releases before V2 named it."""

from deep_ep._C import Config, EventHandle, is_sm90_compiled, topk_idx_t

__all__ = ["Config", "EventHandle", "is_sm90_compiled", "topk_idx_t"]
