"""CUDA arrays as buffers. `aiompi.datatypes.device` gives the outline."""
