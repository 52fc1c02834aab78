"""The C code: raw copies, atomics, the shared-memory ring and reductions.

`memory` and `window` also have a pure Python version, which is used if there was no compiler.
`shared` has none.
"""
