"""What Python cannot say: raw copies, atomics, the ring, small reductions. No protocol is here.

`memory` has a portable twin, which Python imports when there was no compiler. `shared` has none.
"""
