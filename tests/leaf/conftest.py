"""The tests of `aiompi.leaf.shared` need the compiled leaf, which has no portable twin."""

import importlib.util

if not importlib.util.find_spec("aiompi.leaf.shared"):
    collect_ignore = ["test_kernels.py", "test_ring.py", "test_words_and_copies.py"]
