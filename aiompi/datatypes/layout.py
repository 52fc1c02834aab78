"""How a message's bytes differ from flat, native ones in index order."""

FORTRAN = 1
SWAPPED = 2
FOREIGN_FIELDS = 4
"""Never on the wire: a receiving record has fields of the other byte order, and converts them."""
