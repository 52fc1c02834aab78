"""`Datatype`. The work of its constructors and of packing is in modules that load at first use."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self, cast

import numpy as np

from aiompi._util.arguments import at_least
from aiompi._util.attributes import copy_all
from aiompi.datatypes import base
from aiompi.datatypes.base import COMBINERS, ORDER_C, DatatypeBase
from aiompi.datatypes.dtypes import from_code
from aiompi.datatypes.named import NAMED
from aiompi.errors import ArgumentValueError, ErrorClass


class Datatype(DatatypeBase):
    """The type and the layout of a buffer's items. All its methods are local.

    ``Datatype()`` equals ``DATATYPE_NULL``, and ``Datatype(datatype)`` is another handle on it.
    """

    @classmethod
    def _make(cls, combiner: int, inputs: Any, **arguments: Any) -> Self:
        from aiompi.datatypes.constructors import construct

        return cls._on(construct(combiner, inputs, arguments))

    @classmethod
    def _constant_named(cls, name: str) -> "Datatype":
        """The public constant for a named type.

        Buffers are parsed in a layer below this class, so the handle starts as a `DatatypeBase`.
        It gets this class in place, because the fast paths compare handles by identity.
        """
        handle = NAMED[name]
        handle.__class__ = Datatype
        return cast(Datatype, handle)

    def __reduce__(self) -> tuple[Any, ...]:
        from aiompi.datatypes.constructors import recipe

        return type(self)._unpickle, (recipe(self._definition),)

    @classmethod
    def _unpickle(cls, steps: list[Any]) -> "Datatype":
        from aiompi.datatypes.constructors import restore

        definition = restore(steps)
        if cls is Datatype and definition.key in NAMED:
            return cls._constant_named(definition.key)
        return cls._on(definition)

    def Dup(self) -> Self:
        """An equal type, committed if this one is, with the attributes that are to be copied."""
        duplicate = self._make(base.COMBINER_DUP, [self])
        copy_all(self, self._definition.attributes, duplicate._definition.attributes)
        return duplicate

    Create_dup = Dup

    def Create_contiguous(self, count: int) -> Self:
        """``count`` items in a row."""
        return self._make(base.COMBINER_CONTIGUOUS, [self], count=count)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        """``count`` blocks of ``blocklength`` items, whose starts are ``stride`` items apart."""
        combiner = base.COMBINER_VECTOR
        return self._make(combiner, [self], count=count, blocklength=blocklength, stride=stride)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        """As `Create_vector`, with the stride in bytes."""
        combiner = base.COMBINER_HVECTOR
        return self._make(combiner, [self], count=count, blocklength=blocklength, stride=stride)

    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        """Blocks of these lengths at these displacements, both in items."""
        combiner = base.COMBINER_INDEXED
        return self._make(combiner, [self], blocklengths=blocklengths, displacements=displacements)

    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        """As `Create_indexed`, with the displacements in bytes."""
        combiner = base.COMBINER_HINDEXED
        return self._make(combiner, [self], blocklengths=blocklengths, displacements=displacements)

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        """As `Create_indexed`, with one length for all blocks."""
        combiner = base.COMBINER_INDEXED_BLOCK
        return self._make(combiner, [self], blocklength=blocklength, displacements=displacements)

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        """As `Create_hindexed`, with one length for all blocks."""
        combiner = base.COMBINER_HINDEXED_BLOCK
        return self._make(combiner, [self], blocklength=blocklength, displacements=displacements)

    @classmethod
    def Create_struct(
        cls,
        blocklengths: Sequence[int],
        displacements: Sequence[int],
        datatypes: Sequence["Datatype"],
    ) -> Self:
        """Blocks that each have their own type, at displacements in bytes, padded as in C."""
        combiner = base.COMBINER_STRUCT
        return cls._make(
            combiner, datatypes, blocklengths=blocklengths, displacements=displacements
        )

    def Create_subarray(
        self,
        sizes: Sequence[int],
        subsizes: Sequence[int],
        starts: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        """A box of ``subsizes`` from ``starts``, with the extent of an array of ``sizes``."""
        combiner = base.COMBINER_SUBARRAY
        return self._make(
            combiner, [self], sizes=sizes, subsizes=subsizes, starts=starts, order=order
        )

    def Create_darray(
        self,
        size: int,
        rank: int,
        gsizes: Sequence[int],
        distribs: Sequence[int],
        dargs: Sequence[int],
        psizes: Sequence[int],
        order: int = ORDER_C,
    ) -> Self:
        """The share of ``rank`` in an array of ``gsizes``, dealt to a grid of ``psizes``."""
        return self._make(
            base.COMBINER_DARRAY,
            [self],
            size=size,
            rank=rank,
            gsizes=gsizes,
            distribs=distribs,
            dargs=dargs,
            psizes=psizes,
            order=order,
        )

    def Create_resized(self, lb: int, extent: int) -> Self:
        """The same data with an explicit lower bound and extent, in bytes."""
        return self._make(base.COMBINER_RESIZED, [self], lb=lb, extent=extent)

    Resized = Create_resized

    @classmethod
    def Create_f90_integer(cls, r: int) -> Self:
        """The narrowest integer that holds ``r`` decimal digits."""
        return cls._make(base.COMBINER_F90_INTEGER, [], r=r)

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Self:
        """The narrowest real with ``p`` digits and exponents to ``r``; one may be ``UNDEFINED``."""
        return cls._make(base.COMBINER_F90_REAL, [], p=p, r=r)

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Self:
        """The complex form of `Create_f90_real`."""
        return cls._make(base.COMBINER_F90_COMPLEX, [], p=p, r=r)

    @classmethod
    def Get_value_index(cls, value: "Datatype", index: "Datatype") -> Self:
        """The pair type for ``MINLOC`` and ``MAXLOC``, or a null one if there can be none."""
        return cls._make(base.COMBINER_VALUE_INDEX, [value, index])

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        """The Fortran type of a ``TYPECLASS_`` that has ``size`` bytes."""
        from aiompi.datatypes.constructors import match_size

        return cls._on(match_size(typeclass, size))

    @classmethod
    def fromcode(cls, code: str) -> Self:
        """The predefined type for a code such as ``"d"`` or ``"i4"``."""
        return cls._on(from_code(code)._definition)

    @classmethod
    def from_numpy_dtype(cls, dtype: Any) -> Self:
        """A new, committed type with the layout of a numpy dtype in this host's byte order."""
        from aiompi.datatypes.conversion import from_numpy

        return cls._on(from_numpy(dtype)._definition)

    def to_numpy_dtype(self) -> np.dtype[Any]:
        """The numpy dtype with this layout, if one can have it."""
        from aiompi.datatypes.conversion import to_numpy

        return to_numpy(self._known())

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list["Datatype"]]:
        """The constructor's integers, addresses, large counts and types, as MPI 4 lists them."""
        definition = self._known()
        if self.is_named:
            raise ArgumentValueError(f"{self._name} has no contents", ErrorClass.TYPE)
        integers, counts = map(definition.listed, COMBINERS[definition.combiner][1:])
        return integers, [], counts, [Datatype._on(each) for each in definition.inputs]

    @property
    def contents(self) -> tuple[list[int], list[int], list[int], list["Datatype"]]:
        """As `Get_contents`."""
        return self.Get_contents()

    def decode(self) -> tuple["Datatype", str, dict[str, Any]]:
        """The type that this was made from, the constructor's name, and its keyword arguments."""
        definition = self._known()
        inputs = [Datatype._on(each) for each in definition.inputs]
        arguments = {
            name: list(value) if type(value) is list else value
            for name, value in definition.arguments.items()
        }
        old = self if self.is_named else Datatype()
        if definition.combiner == base.COMBINER_STRUCT:
            arguments["datatypes"] = inputs
        elif definition.combiner == base.COMBINER_VALUE_INDEX:
            arguments["value"], arguments["index"] = inputs
        elif inputs:
            old = inputs[0]
        return old, COMBINERS[definition.combiner].name, arguments

    def Pack_size(self, count: int, comm: Any = None) -> int:
        """The bytes that `Pack` writes for ``count`` items. ``comm`` makes no difference."""
        return at_least(0, count, "the count", ErrorClass.COUNT) * self.Get_size()

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Any = None) -> int:
        """Write the items of ``inbuf`` at byte ``position`` of ``outbuf``. Return their end."""
        return _transfer()("Pack", self, inbuf, outbuf, position)

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Any = None) -> int:
        """Fill ``outbuf`` from byte ``position`` of ``inbuf`` on. Return where that ended."""
        return _transfer()("Unpack", self, outbuf, inbuf, position)

    def Pack_external_size(self, datarep: str, count: int) -> int:
        """The bytes that `Pack_external` writes for ``count`` items."""
        _check_representation(datarep)
        each = self._map().repeats * self._map().signature.external_size
        return at_least(0, count, "the count", ErrorClass.COUNT) * each

    def Pack_external(self, datarep: str, inbuf: Any, outbuf: Any, position: int) -> int:
        """As `Pack`, in MPI's portable ``"external32"``. A value that is too wide is refused."""
        _check_representation(datarep)
        return _transfer()("Pack_external", self, inbuf, outbuf, position)

    def Unpack_external(self, datarep: str, inbuf: Any, position: int, outbuf: Any) -> int:
        """As `Unpack`, from what `Pack_external` wrote."""
        _check_representation(datarep)
        return _transfer()("Unpack_external", self, outbuf, inbuf, position)


@cache
def _transfer() -> Callable[[str, Datatype, Any, Any, Any], int]:
    from aiompi.datatypes.pack import transfer

    return transfer


def _check_representation(datarep: Any) -> None:
    if not (isinstance(datarep, str) and datarep == "external32"):
        raise ArgumentValueError(
            f'the data representation is {datarep!r}; give "external32"',
            ErrorClass.UNSUPPORTED_DATAREP,
        )
