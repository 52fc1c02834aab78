"""What a message carries: element types, buffers, reduction operations and Python objects."""
