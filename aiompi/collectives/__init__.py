"""Collective calls. A call passes through these modules, in this order:

1. `call` numbers it, and `coroutine` is what the method returns.
2. Its plan, from `plans`, decodes its arguments into one of the classes of `data`, `items`,
   `blocks` or `equal_blocks`.
3. `selection` chooses the algorithm, for `Allreduce` and every other collective.
4. `algorithms` writes out this rank's steps as a `schedule`, which `schedule_cache` keeps.
5. `executor` runs the steps.

`identity`, `fingerprint` and `unmatched` detect ranks that made different calls. `tags` forgets the
tags that are no longer in use. `axes` finds where the blocks of a multidimensional array lie.
"""
