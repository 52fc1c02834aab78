"""MPI for asyncio."""
