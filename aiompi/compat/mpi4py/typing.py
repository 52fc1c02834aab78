"""The types of buffer arguments."""

from collections.abc import Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeVar

from .MPI import BottomType, Datatype, InPlaceType

__all__ = [
    "Aint",
    "Bottom",
    "BufSpec",
    "BufSpecB",
    "BufSpecV",
    "BufSpecW",
    "Buffer",
    "Count",
    "Displ",
    "InPlace",
    "Offset",
    "SupportsBuffer",
    "SupportsCAI",
    "SupportsDLPack",
    "TargetSpec",
    "TypeSpec",
]

S = TypeVar("S")
T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")


class SupportsBuffer(Protocol):
    """Has Python's buffer protocol."""

    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    """Has the DLPack protocol."""

    def __dlpack__(self, /, *, stream: Any = None) -> object: ...

    def __dlpack_device__(self) -> tuple[int, int]: ...


class SupportsCAI(Protocol):
    """Has the CUDA Array Interface."""

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


Buffer: TypeAlias = SupportsBuffer | SupportsDLPack | SupportsCAI
Bottom: TypeAlias = BottomType | None
InPlace: TypeAlias = InPlaceType | None
Aint: TypeAlias = SupportsIndex
Count: TypeAlias = SupportsIndex
Displ: TypeAlias = SupportsIndex
Offset: TypeAlias = SupportsIndex
TypeSpec: TypeAlias = Datatype | str

_Counts: TypeAlias = Sequence[Count]
_Layout: TypeAlias = tuple[_Counts, Sequence[Displ]]

BufSpecB: TypeAlias = (
    Buffer
    | tuple[Buffer, Count]
    | tuple[Buffer, TypeSpec]
    | tuple[Buffer, Count, TypeSpec]
    | list[Any]
)
"""A buffer of equal blocks, one for each rank."""
BufSpec: TypeAlias = BufSpecB | tuple[Bottom, Count, Datatype]
"""The buffer of one message."""
BufSpecV: TypeAlias = (
    Buffer
    | tuple[Buffer, _Counts | _Layout | TypeSpec]
    | tuple[Buffer, _Counts | _Layout, TypeSpec]
    | tuple[Buffer, _Counts, Sequence[Displ], TypeSpec]
    | tuple[Bottom, _Layout, Datatype]
    | tuple[Bottom, _Counts, Sequence[Displ], Datatype]
    | list[Any]
)
"""A buffer with a count and a displacement for each rank."""
BufSpecW: TypeAlias = (
    tuple[Buffer, Sequence[Datatype]]
    | tuple[Buffer | Bottom, _Layout, Sequence[Datatype]]
    | tuple[Buffer | Bottom, _Counts, Sequence[Displ], Sequence[Datatype]]
    | list[Any]
)
"""A buffer with a datatype for each rank too."""
TargetSpec: TypeAlias = (
    Displ
    | tuple[()]
    | tuple[Displ]
    | tuple[Displ, Count]
    | tuple[Displ, Count, TypeSpec]
    | list[Any]
)
"""The place of a one-sided call in its target's window."""
