"""The C code: raw copies, atomics, the shared-memory ring, reductions and file access.

`memory`, `window` and `files` also have a pure Python version, which is used if there was no
compiler. `shared` has none.
"""
