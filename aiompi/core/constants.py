"""The special values of ranks, tags and counts."""

ANY_SOURCE = -2
PROC_NULL = -1
ROOT = -3
ANY_TAG = -1
UNDEFINED = -32766
MAX_TAG = (1 << 63) - 1
