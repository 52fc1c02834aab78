"""The code that aiompi's ranks and the peers' ranks both run.

The peers get a copy with ``async`` and ``await`` removed, in an environment without aiompi. So
these modules import aiompi only as ``import aiompi as MPI``, import each other relatively, do
not use asyncio, and await only calls. `aiompi.bench.blocking` refuses anything else.
"""
