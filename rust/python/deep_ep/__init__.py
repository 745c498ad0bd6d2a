"""DeepEP's Python API, on Ferry."""
