"""`Datatype`: the public class. The code of its constructors and of packing loads on first use."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self, cast

import numpy as np

from aiompi._util.arguments import at_least
from aiompi._util.attributes import copy_all
from aiompi._util.handles import HandleMethods
from aiompi.datatypes import base
from aiompi.datatypes.base import COMBINERS, ORDER_C, DatatypeBase
from aiompi.datatypes.dtypes import from_code
from aiompi.datatypes.named import NAMED
from aiompi.errors import ArgumentValueError, ErrorClass


class Datatype(DatatypeBase, HandleMethods):
    """The type of a buffer's items, and where their bytes lie. All methods are local.

    A numpy view or a structured array needs no datatype. Use one to port MPI code, for a layout
    that no view has, for ``Alltoallw``, or for the target of a one-sided call. ``Datatype()``
    equals ``DATATYPE_NULL``, and ``Datatype(datatype)`` is another handle on ``datatype``.
    Datatypes can be pickled.

    **Predefined types.** A derived type that is made of one of these has its operations. Arithmetic
    is ``SUM`` and ``PROD``, and order is ``MIN`` and ``MAX``.

    - C integers (arithmetic, order, logical, bitwise): ``SIGNED_CHAR``, ``SHORT``, ``INT``,
      ``LONG``, ``LONG_LONG``, their ``UNSIGNED`` forms, and ``INT8_T`` to ``UINT64_T``.
    - Other integers (arithmetic, order, bitwise): ``AINT``, ``OFFSET``, ``COUNT``, ``INTEGER``, and
      ``INTEGER1`` to ``INTEGER8``.
    - Floating point (arithmetic, order): ``BFLOAT16_T``, ``FLOAT16_T``, ``FLOAT``, ``DOUBLE``,
      ``LONG_DOUBLE``, ``REAL``, ``DOUBLE_PRECISION``, and ``REAL2`` to ``REAL16``.
    - Complex (arithmetic): ``C_FLOAT16_COMPLEX``, ``C_FLOAT_COMPLEX``, ``C_DOUBLE_COMPLEX``,
      ``C_LONG_DOUBLE_COMPLEX``, the ``CXX_`` forms of the last three, ``COMPLEX``,
      ``DOUBLE_COMPLEX``, and ``COMPLEX4`` to ``COMPLEX32``.
    - Booleans (logical, bitwise): ``C_BOOL`` and ``CXX_BOOL``.
    - Fortran logicals (logical): ``LOGICAL``, and ``LOGICAL1`` to ``LOGICAL8``.
    - Pairs (``MINLOC``, ``MAXLOC``): ``SHORT_INT``, ``INT_INT``, ``LONG_INT``, ``FLOAT_INT``,
      ``DOUBLE_INT``, ``LONG_DOUBLE_INT``, ``TWOINTEGER``, ``TWOREAL`` and ``TWODOUBLE_PRECISION``.
      They are padded as in C, which is numpy's ``align=True``.
    - ``BYTE`` (bitwise).
    - Only user-defined operations: ``CHAR``, ``WCHAR``, ``CHARACTER``, ``PACKED``, ``TWOCOMPLEX``
      and ``TWODOUBLE_COMPLEX``.

    ``INTEGER16`` and ``LOGICAL16`` are unavailable. So are ``REAL16`` and ``COMPLEX32`` unless a
    long double is IEEE quad, which it is not on x86. An unavailable type is false and equals
    ``DATATYPE_NULL``. Using it raises an `MPIError` of class ``ERR_TYPE`` that gives the reason.

    **Derived types.** A ``Create_`` method returns a new type, which needs `Commit` before it is
    used in communication or packing. `Free` is optional. Types nest to any depth. Strides and
    displacements may be negative, and blocks may be empty. Sizes and displacements go up to 2**62
    bytes. Adjacent blocks are merged and regular ones are stored as loops, so a vector of 10**9
    blocks takes no more memory than a vector of two. Where MPI libraries differ on bounds, aiompi
    follows MPICH.

    **Addresses.** With ``BOTTOM`` as the buffer, displacements are addresses from `Get_address`, so
    one message can hold several arrays. That memory is not checked: keep the arrays alive until the
    call is complete.

    **Errors.** A constructor raises an `MPIError` that is also a `TypeError` or `ValueError` for a
    negative count, lists of different lengths, or a null type. A call refuses a type that is
    uncommitted, freed or unavailable, or that reaches outside its buffer. It also refuses a receive
    whose blocks overlap, within one type or between the blocks of a ``v`` or ``w`` collective. Only
    an irregular interleaving of more than 2**22 runs of bytes is too costly to check.
    """

    __module__ = "aiompi"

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
        from aiompi.datatypes.constructors import pickle_steps

        return type(self)._unpickle, (pickle_steps(self._definition),)

    @classmethod
    def _unpickle(cls, steps: list[Any]) -> "Datatype":
        """Stored pickles call this method, so keep its name and its arguments."""
        from aiompi.datatypes.constructors import from_pickle_steps

        definition = from_pickle_steps(steps)
        if cls is Datatype and definition.key in NAMED:
            return cls._constant_named(definition.key)
        return cls._on(definition)

    def Dup(self) -> Self:
        """Return an equal type, which is committed if this one is.

        Attributes go through their copy callbacks. The name is not copied.
        """
        duplicate = self._make(base.COMBINER_DUP, [self])
        copy_all(self, self._definition.attributes, duplicate._definition.attributes)
        return duplicate

    Create_dup = Dup

    def Create_contiguous(self, count: int) -> Self:
        """Return a new type of ``count`` consecutive items of this type."""
        return self._make(base.COMBINER_CONTIGUOUS, [self], count=count)

    def Create_vector(self, count: int, blocklength: int, stride: int) -> Self:
        """Return a new type of evenly spaced blocks of this type.

        Args:
            count: The number of blocks.
            blocklength: The number of items in each block.
            stride: The distance from the start of one block to the start of the next, in items.
        """
        combiner = base.COMBINER_VECTOR
        return self._make(combiner, [self], count=count, blocklength=blocklength, stride=stride)

    def Create_hvector(self, count: int, blocklength: int, stride: int) -> Self:
        """Return a new type of blocks, as `Create_vector` with ``stride`` in bytes."""
        combiner = base.COMBINER_HVECTOR
        return self._make(combiner, [self], count=count, blocklength=blocklength, stride=stride)

    def Create_indexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        """Return a new type of blocks of this type, each with its own length and position.

        Args:
            blocklengths: The number of items in each block.
            displacements: The start of each block, in items.
        """
        combiner = base.COMBINER_INDEXED
        return self._make(combiner, [self], blocklengths=blocklengths, displacements=displacements)

    def Create_hindexed(self, blocklengths: Sequence[int], displacements: Sequence[int]) -> Self:
        """Return a new type of blocks, as `Create_indexed` with ``displacements`` in bytes."""
        combiner = base.COMBINER_HINDEXED
        return self._make(combiner, [self], blocklengths=blocklengths, displacements=displacements)

    def Create_indexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        """Return a new type of blocks, as `Create_indexed` with one ``blocklength`` for all."""
        combiner = base.COMBINER_INDEXED_BLOCK
        return self._make(combiner, [self], blocklength=blocklength, displacements=displacements)

    def Create_hindexed_block(self, blocklength: int, displacements: Sequence[int]) -> Self:
        """Return a new type of blocks, as `Create_hindexed` with one ``blocklength`` for all."""
        combiner = base.COMBINER_HINDEXED_BLOCK
        return self._make(combiner, [self], blocklength=blocklength, displacements=displacements)

    @classmethod
    def Create_struct(
        cls,
        blocklengths: Sequence[int],
        displacements: Sequence[int],
        datatypes: Sequence["Datatype"],
    ) -> Self:
        """Return a new type of blocks that each have their own type.

        The bounds enclose all blocks, even beside a resized type. A struct of several types is
        padded as in C. Use `Create_resized` on the result to get the same extent in every MPI
        library.

        Args:
            blocklengths: The number of items in each block.
            displacements: The start of each block, in bytes.
            datatypes: The type of each block's items.
        """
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
        """Return a new type for a rectangular part of an array. Its extent is the whole array.

        Args:
            sizes: The shape of the whole array, in items of this type.
            subsizes: The shape of the part.
            starts: The index of the part's first item.
            order: ``ORDER_C`` or ``ORDER_F``.

        Raises:
            ValueError: The part reaches outside the array.
        """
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
        """Return a new type for one rank's part of an array that is distributed over a grid.

        Args:
            size: The number of ranks.
            rank: The rank whose part is wanted. Ranks fill the grid in row-major order.
            gsizes: The shape of the whole array, in items of this type.
            distribs: For each dimension, ``DISTRIBUTE_BLOCK``, ``DISTRIBUTE_CYCLIC`` or
                ``DISTRIBUTE_NONE``.
            dargs: For each dimension, the block length or ``DISTRIBUTE_DFLT_DARG``.
            psizes: The shape of the grid of ranks.
            order: ``ORDER_C`` or ``ORDER_F``.

        Raises:
            ValueError: The grid does not have ``size`` ranks, or the blocks don't cover the array.
        """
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
        """Return a new type with the same data and explicit bounds.

        Args:
            lb: The lower bound, in bytes.
            extent: The distance from one item to the next, in bytes.
        """
        return self._make(base.COMBINER_RESIZED, [self], lb=lb, extent=extent)

    Resized = Create_resized

    @classmethod
    def Create_f90_integer(cls, r: int) -> Self:
        """Return the narrowest predefined integer type that holds ``r`` decimal digits.

        Raises:
            ValueError: No type is wide enough.
        """
        return cls._make(base.COMBINER_F90_INTEGER, [], r=r)

    @classmethod
    def Create_f90_real(cls, p: int, r: int) -> Self:
        """Return the narrowest predefined real type with the given precision and range.

        Args:
            p: The number of decimal digits, or ``UNDEFINED``.
            r: The largest decimal exponent, or ``UNDEFINED``.

        Raises:
            ValueError: No type is wide enough, or both arguments are ``UNDEFINED``.
        """
        return cls._make(base.COMBINER_F90_REAL, [], p=p, r=r)

    @classmethod
    def Create_f90_complex(cls, p: int, r: int) -> Self:
        """Return the complex type whose parts are `Create_f90_real` of the same arguments."""
        return cls._make(base.COMBINER_F90_COMPLEX, [], p=p, r=r)

    @classmethod
    def Get_value_index(cls, value: "Datatype", index: "Datatype") -> Self:
        """Return the pair type for ``MINLOC`` and ``MAXLOC``, or a null type if there is none.

        Args:
            value: A predefined integer or floating-point type.
            index: A predefined integer type.
        """
        return cls._make(base.COMBINER_VALUE_INDEX, [value, index])

    @classmethod
    def Match_size(cls, typeclass: int, size: int) -> Self:
        """Return the predefined Fortran type of a class and a size.

        Args:
            typeclass: One of the ``TYPECLASS_`` constants.
            size: The size in bytes.

        Raises:
            ValueError: There is no such type.
        """
        from aiompi.datatypes.constructors import match_size

        return cls._on(match_size(typeclass, size))

    @classmethod
    def fromcode(cls, code: str) -> Self:
        """Return the predefined type for a numpy type ``code``, such as ``"d"`` or ``"i4"``.

        Raises:
            ValueError: The code is unknown, or is not in this host's byte order.
        """
        return cls._on(from_code(code)._definition)

    @classmethod
    def from_numpy_dtype(cls, dtype: Any) -> Self:
        """Return a new, committed type with the layout of a numpy dtype.

        Args:
            dtype: Anything that `numpy.dtype` accepts, structured or not.

        Raises:
            TypeError: It is not a dtype, or it holds Python objects.
            ValueError: It is not in this host's byte order.
        """
        from aiompi.datatypes.conversion import from_numpy

        return cls._on(from_numpy(dtype)._definition)

    def to_numpy_dtype(self) -> np.dtype[Any]:
        """Return the numpy dtype with the layout of this type.

        Raises:
            ValueError: No dtype can have this layout. The message says why.
        """
        from aiompi.datatypes.conversion import to_numpy

        return to_numpy(self._known())

    def Get_contents(self) -> tuple[list[int], list[int], list[int], list["Datatype"]]:
        """Return the constructor's arguments, as MPI 4 lists them. `decode` is easier to read.

        Returns:
            Four lists: the integers, addresses, large counts and datatypes.

        Raises:
            ValueError: This is a named type, which no constructor made.
        """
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
        """Return how this type was constructed.

        Returns:
            The type that it was made from, the constructor's name (such as ``"VECTOR"``), and the
            constructor's keyword arguments.
        """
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
        """Return the exact number of bytes that `Pack` writes for ``count`` items.

        ``comm`` has no effect.
        """
        return at_least(0, count, "the count", ErrorClass.COUNT) * self.Get_size()

    def Pack(self, inbuf: Any, outbuf: Any, position: int, comm: Any = None) -> int:
        """Copy items of this type into a byte buffer, without gaps.

        Args:
            inbuf: The buffer of items, of which all that fit are packed; or ``[buf, count]``.
            outbuf: The byte buffer.
            position: The byte of ``outbuf`` at which to start.
            comm: Has no effect.

        Returns:
            The position after the last byte written.

        Raises:
            ValueError: ``outbuf`` is too short, or the type is not committed. Nothing is written.
        """
        return _transfer()(self, inbuf, outbuf, position, False, False)

    def Unpack(self, inbuf: Any, position: int, outbuf: Any, comm: Any = None) -> int:
        """Copy items of this type out of a byte buffer that `Pack` wrote.

        Args:
            inbuf: The byte buffer.
            position: The byte of ``inbuf`` at which to start.
            outbuf: The buffer of items, of which all that fit are filled; or ``[buf, count]``.
            comm: Has no effect.

        Returns:
            The position after the last byte read.

        Raises:
            ValueError: ``inbuf`` is too short, or the type is not committed. Nothing is written.
        """
        return _transfer()(self, outbuf, inbuf, position, True, False)

    def Pack_external_size(self, datarep: str, count: int) -> int:
        """Return the number of bytes that `Pack_external` writes for ``count`` items."""
        _check_representation(datarep)
        each = self._map().repeats * self._map().signature.external_size
        return at_least(0, count, "the count", ErrorClass.COUNT) * each

    def Pack_external(self, datarep: str, inbuf: Any, outbuf: Any, position: int) -> int:
        """As `Pack`, in MPI's portable representation. ``datarep`` must be ``"external32"``.

        That is big-endian and has no padding. ``LONG`` and ``UNSIGNED_LONG`` take 4 bytes,
        ``WCHAR`` takes 2, and ``LONG_DOUBLE`` is IEEE quad. Use ``INT64_T`` for 64-bit integers.

        Raises:
            ValueError: A value is too wide for its external size. Nothing is written.
        """
        _check_representation(datarep)
        return _transfer()(self, inbuf, outbuf, position, False, True)

    def Unpack_external(self, datarep: str, inbuf: Any, position: int, outbuf: Any) -> int:
        """As `Unpack`, for a byte buffer that `Pack_external` wrote."""
        _check_representation(datarep)
        return _transfer()(self, outbuf, inbuf, position, True, True)


@cache
def _transfer() -> Callable[[Datatype, Any, Any, Any, bool, bool], int]:
    from aiompi.datatypes.pack import transfer

    return transfer


def _check_representation(datarep: Any) -> None:
    if not (isinstance(datarep, str) and datarep == "external32"):
        raise ArgumentValueError(
            f'the data representation is {datarep!r}; give "external32"',
            ErrorClass.UNSUPPORTED_DATAREP,
        )
