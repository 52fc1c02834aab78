from aiompi.leaf.memory cimport Span


cpdef object dumps(object value)
cpdef object loads(Span data)
