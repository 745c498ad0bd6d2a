"""Expert-parallel dispatch and combine for PyTorch."""

from ._native import __version__

__all__ = ["__version__"]
