"""The buffers of DeepEP's three generations: V1 (`legacy`), V2 (`elastic`) and V2.5 (`ep`)."""
