"""The collective algorithms: a file for each collective.

They are written with `aiompi.collectives.schedule`, and chosen by `aiompi.collectives.selection`.

Every reduction folds in rank order unless its rule says that it needs a commutative operation.
Each item is combined on one rank alone, or by the same operations in the same order on every rank,
so floating-point results have the same bits everywhere and every time.
"""
