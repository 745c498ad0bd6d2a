"""The native module of DeepEP's hybrid-ep branch.

Megatron-LM looks here for `HybridEpConfigInstance.topk`, and then routes by top-k ids.
"""

from deep_ep.buffers._hybrid_handle import BufferConfig, Configurer, HybridEpConfigInstance

__all__ = ["BufferConfig", "Configurer", "HybridEpConfigInstance"]
