from aiompi.leaf.memory cimport Span


cpdef size_t address_of(Span memory) noexcept
