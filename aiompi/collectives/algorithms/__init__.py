"""The collective algorithms, a file a family, in the language of `aiompi.collectives.steps`.

Every reduction folds in rank order unless its rule says that it needs a commutative operation.
Each item is combined on one rank alone, or by the same operations in the same order on every rank,
so floating-point results have the same bits everywhere and every time.
"""
