#error "aiompi provides this mpi4py, and it has no C API. Build with the real mpi4py."
