"""Utilities on top of ``mpi4py.MPI``."""
