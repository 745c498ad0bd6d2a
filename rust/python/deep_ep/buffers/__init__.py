"""The three generations of buffer."""
