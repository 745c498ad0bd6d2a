"""Where releases before V2 had `Buffer`."""

from deep_ep.buffers.legacy import Buffer

__all__ = ["Buffer"]
