"""The names of DeepEP's native module."""

import torch

from deep_ep._sizes import Config
from deep_ep.utils.event import EventHandle

# int32 works too.
topk_idx_t = torch.int64


def is_sm90_compiled() -> bool:
    return True


__all__ = ["Config", "EventHandle", "is_sm90_compiled", "topk_idx_t"]
