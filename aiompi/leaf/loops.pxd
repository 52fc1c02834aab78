cpdef object running_loop()
