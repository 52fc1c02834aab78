"""`DatatypeBase`, the handle that buffers work with, and the definition that handles share."""

from typing import Any, NamedTuple, Self

import numpy as np

from aiompi._util.attributes import AttributeMethods, Attributes, KeyvalTable, delete_all
from aiompi.datatypes.dataloop import DatatypeHandle, ItemLayout
from aiompi.datatypes.elements import BFLOAT16
from aiompi.datatypes.typemap import NO_MAP, TypeMap, operand_number
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass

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
    """A constructor's name, and the arguments that `Get_contents` lists as integers and counts.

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
    """What all handles on one datatype share. ``inputs`` and ``arguments`` made it."""

    def __init__(
        self,
        typemap: TypeMap,
        combiner: int,
        inputs: list["DatatypeDefinition"],
        arguments: dict[str, Any],
    ) -> None:
        self.typemap = typemap
        self.item_layout = ItemLayout(typemap.dataloop, typemap.extent, typemap.signature.element)
        self.combiner = combiner
        self.inputs = inputs
        self.arguments = arguments
        self.key = ""
        """The original name of a predefined type, which identifies it. Empty for others."""
        self.name = ""
        self.dtype: np.dtype[Any] | None = None
        """The numpy dtype that has exactly the layout of one item, if it is known."""
        self.committed = False
        self.unavailable = ""
        """Why this platform can't represent the type."""
        self.description: bytes | None = None
        self.attributes: Attributes = {}

    def predefine(self, key: str, dtype: np.dtype[Any] | None) -> "DatatypeDefinition":
        """Make this a predefined type, which is committed and is never freed."""
        self.key, self.dtype, self.committed = key, dtype, True
        return self

    def listed(self, names: str) -> list[int]:
        """The arguments that a `Combiner` names, as one flat list."""
        numbers: list[int] = []
        for name in names.split():
            value = self.arguments[name.lstrip("#")]
            numbers += [len(value)] if name[0] == "#" else value if type(value) is list else [value]
        return numbers


NULL = DatatypeDefinition(NO_MAP, COMBINER_NAMED, [], {})
NULL.key = NULL.name = "MPI_DATATYPE_NULL"


class DatatypeBase(DatatypeHandle, AttributeMethods):
    """The part of `Datatype` that needs no constructor and no buffer.

    ``_dtype`` is the element type that predefined operations use.
    """

    _keyvals = KeyvalTable("Datatype")

    def __init__(self, datatype: "DatatypeBase | None" = None) -> None:
        if not (datatype is None or isinstance(datatype, DatatypeBase)):
            raise ArgumentTypeError(f"{datatype!r} is not a Datatype", ErrorClass.TYPE)
        self._constant = False
        self._bind(NULL if datatype is None else datatype._definition)

    def _bind(self, definition: DatatypeDefinition) -> None:
        self._definition = definition
        self._name = definition.key or f"a {COMBINERS[definition.combiner].name.lower()} datatype"
        self._item_layout = definition.item_layout if definition.committed else None
        self._size = definition.item_layout.dataloop.size
        self._element = definition.item_layout.element
        self._dtype = definition.typemap.operand.dtype
        self._operand = operand_number(definition.typemap.operand) if self._size else 0
        self._private_copy: DatatypeBase | None = None
        """Another handle, which a user's operation gets, so that `Free` does not affect it."""

    @classmethod
    def _on(cls, definition: DatatypeDefinition) -> Self:
        """A new handle on ``definition``."""
        handle = cls.__new__(cls)
        DatatypeBase.__init__(handle)
        handle._bind(definition)
        return handle

    def _known(self) -> DatatypeDefinition:
        """The definition, or an error if the type is null or unavailable."""
        definition = self._definition
        if definition is NULL:
            raise ArgumentTypeError(
                "the datatype is DATATYPE_NULL, or was freed; give one such as aiompi.DOUBLE",
                ErrorClass.TYPE,
            )
        if definition.unavailable:
            raise ArgumentTypeError(
                f"{self._name} is unavailable: {definition.unavailable}", ErrorClass.TYPE
            )
        return definition

    def _map(self) -> TypeMap:
        return self._known().typemap

    def _ready(self) -> ItemLayout:
        """The layout of one item, or an error if the type is not committed."""
        if not self._known().committed:
            raise ArgumentValueError(
                f"{self._label()} is not committed; call its Commit() first", ErrorClass.TYPE
            )
        return self._definition.item_layout

    def _describe(self) -> bytes:
        """The committed layout, in the form in which it is sent to a peer."""
        from aiompi.datatypes.dataloop_encoding import describe

        item_layout, definition = self._ready(), self._definition
        if definition.description is None:
            definition.description = describe(item_layout)
        return definition.description

    def _label(self) -> str:
        """The type's name in error messages."""
        return self._definition.name or self._name if self else self._name

    def __repr__(self) -> str:
        return f"<aiompi.Datatype {self._label()}>"

    def __bool__(self) -> bool:
        return self._definition is not NULL and not self._definition.unavailable

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DatatypeBase):
            return False
        return self._definition is other._definition or not (self or other)

    def __hash__(self) -> int:
        return hash(self._definition if self else NULL)

    def Commit(self) -> Self:
        """Make the type usable in communication and packing, and return it."""
        self._known().committed = True
        self._bind(self._definition)
        return self

    def Free(self) -> None:
        """Delete the attributes, and make this handle null.

        Operations that have started, and types made from this one, are not affected.

        Raises:
            MPIError: The handle is null, or is a constant such as ``DOUBLE``.
        """
        definition = self._known()
        if self._constant:
            raise ArgumentValueError(
                f"{self._name} is predefined; it can't be freed", ErrorClass.TYPE
            )
        if not definition.key:
            delete_all(self, definition.attributes)
        self._bind(NULL)

    def free(self) -> None:
        """As `Free`, but it does nothing to a null or predefined type."""
        if not self.is_predefined:
            self.Free()

    def _read_name(self) -> str:
        return self._definition.name

    def _write_name(self, name: str) -> None:
        self._known().name = name

    def _attributes(self, call: str) -> Attributes:
        return self._known().attributes

    def Get_size(self) -> int:
        """Return the number of bytes of data in one item, without gaps or padding."""
        return self._map().dataloop.size

    def Get_extent(self) -> tuple[int, int]:
        """Return the lower bound, and the distance from one item to the next, in bytes."""
        return self._map().lb, self._map().extent

    def Get_true_extent(self) -> tuple[int, int]:
        """Return `true_lb` and `true_extent`, which ignore padding and resizing."""
        dataloop = self._map().dataloop
        return dataloop.low, dataloop.high - dataloop.low

    def Get_envelope(self) -> tuple[int, int, int, int, int]:
        """Return the lengths of the four lists of `Get_contents`, and the `combiner`."""
        definition = self._known()
        combiner = COMBINERS[definition.combiner]
        integers, counts = (len(definition.listed(names)) for names in combiner[1:])
        return integers, 0, counts, len(definition.inputs), definition.combiner

    @property
    def size(self) -> int:
        """As `Get_size`."""
        return self.Get_size()

    @property
    def extent(self) -> int:
        """The bytes from one item to the next."""
        return self._map().extent

    @property
    def lb(self) -> int:
        """The lower bound."""
        return self._map().lb

    @property
    def ub(self) -> int:
        """The upper bound."""
        return self._map().ub

    @property
    def true_extent(self) -> int:
        """The number of bytes from `true_lb` to `true_ub`."""
        return self.Get_true_extent()[1]

    @property
    def true_lb(self) -> int:
        """The displacement of the lowest byte of data."""
        return self._map().dataloop.low

    @property
    def true_ub(self) -> int:
        """The displacement past the highest byte of data."""
        return self._map().dataloop.high

    @property
    def envelope(self) -> tuple[int, int, int, int, int]:
        """As `Get_envelope`."""
        return self.Get_envelope()

    @property
    def combiner(self) -> int:
        """The ``COMBINER_`` constant of the constructor that made the type."""
        return self._known().combiner

    @property
    def is_named(self) -> bool:
        """Whether it is one of the constants, such as ``DOUBLE``."""
        return self._definition.combiner == COMBINER_NAMED

    @property
    def is_predefined(self) -> bool:
        """Whether it needs neither `Commit` nor `Free`."""
        return bool(self._definition.key)

    @property
    def typechar(self) -> str:
        """numpy's character code for the type; ``V`` unless it is a basic one."""
        dtype = self._definition.dtype
        if dtype is BFLOAT16:
            return "E"
        return "" if not self else "V" if dtype is None else "c" if dtype == "S1" else dtype.char

    @property
    def typestr(self) -> str:
        """numpy's kind and width for the type, such as ``f8``."""
        dtype = self._definition.dtype
        return "" if not self else f"V{self.extent}" if dtype is None else dtype.str[1:]

    def tocode(self) -> str:
        """Return numpy's character code for a basic type.

        Raises:
            ValueError: The type has no code.
        """
        if self.typechar in "V":
            raise ArgumentValueError(f"{self._label()} has no type code", ErrorClass.TYPE)
        return self.typechar
