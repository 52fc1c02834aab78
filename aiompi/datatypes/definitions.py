"""What the handles on one datatype share, and MPI's constants for describing it."""

from typing import Any, NamedTuple

import numpy as np

from aiompi._util.attributes import Attributes
from aiompi.datatypes.dataloop import ItemLayout
from aiompi.datatypes.typemap import TypeMap

COMBINER_NAMED, COMBINER_DUP, COMBINER_CONTIGUOUS, COMBINER_VECTOR = 1, 2, 3, 4
COMBINER_HVECTOR, COMBINER_INDEXED, COMBINER_HINDEXED, COMBINER_INDEXED_BLOCK = 6, 7, 9, 10
COMBINER_STRUCT, COMBINER_SUBARRAY, COMBINER_DARRAY = 12, 13, 14
COMBINER_F90_REAL, COMBINER_F90_COMPLEX, COMBINER_F90_INTEGER = 15, 16, 17
COMBINER_RESIZED, COMBINER_HINDEXED_BLOCK, COMBINER_VALUE_INDEX = 18, 19, 20
ORDER_C, ORDER_FORTRAN = 56, 57
ORDER_F = ORDER_FORTRAN
DISTRIBUTE_BLOCK, DISTRIBUTE_CYCLIC, DISTRIBUTE_NONE, DISTRIBUTE_DFLT_DARG = 121, 122, 123, -49767
TYPECLASS_REAL, TYPECLASS_INTEGER, TYPECLASS_COMPLEX, TYPECLASS_LOGICAL = 1, 2, 3, 4


class Combiner(NamedTuple):
    """A constructor's name, and which of its arguments `Get_contents` lists as what.

    ``#name`` stands for the length of an argument.
    """

    name: str
    integers: str = ""
    counts: str = ""


COMBINERS = {
    COMBINER_NAMED: Combiner("NAMED"),
    COMBINER_DUP: Combiner("DUP"),
    COMBINER_CONTIGUOUS: Combiner("CONTIGUOUS", "", "count"),
    COMBINER_VECTOR: Combiner("VECTOR", "", "count blocklength stride"),
    COMBINER_HVECTOR: Combiner("HVECTOR", "", "count blocklength stride"),
    COMBINER_INDEXED: Combiner("INDEXED", "", "#displacements blocklengths displacements"),
    COMBINER_HINDEXED: Combiner("HINDEXED", "", "#displacements blocklengths displacements"),
    COMBINER_INDEXED_BLOCK: Combiner(
        "INDEXED_BLOCK", "", "#displacements blocklength displacements"
    ),
    COMBINER_HINDEXED_BLOCK: Combiner(
        "HINDEXED_BLOCK", "", "#displacements blocklength displacements"
    ),
    COMBINER_STRUCT: Combiner("STRUCT", "", "#displacements blocklengths displacements"),
    COMBINER_SUBARRAY: Combiner("SUBARRAY", "#sizes order", "sizes subsizes starts"),
    COMBINER_DARRAY: Combiner("DARRAY", "size rank #gsizes distribs dargs psizes order", "gsizes"),
    COMBINER_F90_REAL: Combiner("F90_REAL", "p r"),
    COMBINER_F90_COMPLEX: Combiner("F90_COMPLEX", "p r"),
    COMBINER_F90_INTEGER: Combiner("F90_INTEGER", "r"),
    COMBINER_RESIZED: Combiner("RESIZED", "", "lb extent"),
    COMBINER_VALUE_INDEX: Combiner("VALUE_INDEX"),
}


class DatatypeDefinition:
    """``inputs`` and ``arguments`` are what the constructor was given."""

    def __init__(
        self,
        typemap: TypeMap,
        combiner: int,
        inputs: list["DatatypeDefinition"],
        arguments: dict[str, Any],
    ) -> None:
        self.typemap = typemap
        self.tile = ItemLayout(typemap.pattern, typemap.extent, typemap.signature.element)
        self.combiner = combiner
        self.inputs = inputs
        self.arguments = arguments
        self.key = ""
        """What a predefined type was first called. It tells one from any other."""
        self.name = ""
        self.dtype: np.dtype[Any] | None = None
        """Set if an item is just what this numpy dtype is."""
        self.committed = False
        self.unavailable = ""
        """Why this platform can't represent the type."""
        self.description: bytes | None = None
        self.attributes: Attributes = {}

    def predefine(self, key: str, dtype: np.dtype[Any] | None) -> "DatatypeDefinition":
        """Be ready for use, and never freed."""
        self.key, self.dtype, self.committed = key, dtype, True
        return self

    def listed(self, names: str) -> list[int]:
        """The arguments that a `Combiner` names, as one flat list."""
        numbers: list[int] = []
        for name in names.split():
            value = self.arguments[name.lstrip("#")]
            numbers += [len(value)] if name[0] == "#" else value if type(value) is list else [value]
        return numbers
