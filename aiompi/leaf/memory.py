"""`Span` on memoryviews, for an installation without a compiler. ``memory.pyx`` shadows it."""

from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

NOT_AN_ARRAY, C_ORDER, FORTRAN_ORDER, STRIDED = range(4)
RAW_BYTES = 24
"""What `Span.hold_buffer` returns for untyped bytes. No dtype of numbers has this number."""
_dropped_owners: list[object] | None = None


def collect_dropped_owners(owners: list[object] | None) -> None:
    """From now on, a span that lets go of an object adds it to ``owners``. None ends that."""
    global _dropped_owners
    if owners is not None:
        Span.__del__ = _note_drop  # type: ignore[attr-defined]
    elif _dropped_owners is not None:
        del Span.__del__  # type: ignore[attr-defined]
    _dropped_owners = owners


def _note_drop(span: "Span") -> None:
    if (owners := _dropped_owners) is not None:
        owners.append(getattr(span, "_view", None))


class Span:
    """A run of bytes in another object's memory, which it keeps alive."""

    def __init__(self, owner: object = None) -> None:
        self.hold(b"" if owner is None else owner)

    def hold(self, owner: Any) -> None:
        """Cover all of a C-contiguous buffer."""
        view = memoryview(owner)
        _note_drop(self)
        self._view = view.cast("B") if view.nbytes else memoryview(bytearray())
        self.nbytes = view.nbytes
        self.readonly = view.readonly

    def release(self) -> None:
        """Cover nothing, and let go of the memory."""
        self.hold(bytearray())

    def hold_numbers(self, source: Any) -> int:
        """Cover a C-contiguous array of native numbers, and return `number_of` it; or -1."""
        if order_of(source) != C_ORDER or number_of(source) < 0:
            return -1
        self.hold(np.asarray(source).reshape(-1).view(np.uint8))
        return number_of(source)

    def hold_extent(self, array: NDArray[Any]) -> int:
        """Cover any array from its lowest byte to its highest. Return where its first item is."""
        if not array.nbytes:
            self.release()
            return 0
        array = np.atleast_1d(np.asarray(array))
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
        extent = sum(map(abs, reaches)) + array.itemsize
        self.hold(as_strided(lowest.reshape(1).view(np.uint8), (extent,), (1,)))
        return -sum(reach for reach in reaches if reach < 0)

    def hold_buffer(self, source: Any) -> int:
        """Cover a flat buffer of native numbers or of bytes, or None, which is no bytes.

        Return the ``dtype.num`` of the numbers, or `RAW_BYTES`. For anything else, return -1.
        """
        try:
            view = memoryview(b"" if source is None else source)
        except (TypeError, ValueError, BufferError):
            return -1
        flat = view.ndim == 1 and view.c_contiguous and not isinstance(source, np.generic)
        if not (flat and len(view.format) == 1 and view.format in "Bc?bhHiIlLqQfd"):
            return -1
        self.hold(view)
        return RAW_BYTES if view.format in "Bc" else np.dtype(view.format).num

    def allocate(self, nbytes: int) -> None:
        """Cover new memory, whose contents are undefined."""
        self.hold(np.empty(nbytes, np.uint8))

    def freeze(self) -> None:
        """Become read-only."""
        self._view, self.readonly = self._view.toreadonly(), True

    def narrow(self, source: "Span", offset: int, nbytes: int) -> None:
        """Cover a part of ``source``, which may be this span."""
        _note_drop(self)
        self._view = source.view(offset, nbytes)
        self.nbytes = nbytes
        self.readonly = source.readonly

    def view(self, offset: int, nbytes: int) -> memoryview:
        """A part of the span, not copied."""
        if offset < 0 or nbytes < 0 or offset + nbytes > self.nbytes:
            raise IndexError(f"{nbytes} bytes at {offset} are outside a span of {self.nbytes}")
        return self._view[offset : offset + nbytes]

    def read(self, offset: int, nbytes: int) -> bytes:
        """A copy of a part of the span."""
        return bytes(self.view(offset, nbytes))

    def write(self, offset: int, source: "Span", source_offset: int, nbytes: int) -> None:
        """Copy bytes in. The two ranges may overlap."""
        target, data = self.view(offset, nbytes), source.view(source_offset, nbytes)
        if nbytes:
            target[:] = data

    def write_blocks(
        self,
        offset: int,
        stride: int,
        source: "Span",
        source_offset: int,
        source_stride: int,
        count: int,
        width: int,
        reverse: bool,
    ) -> None:
        """Copy in ``count`` evenly spaced blocks of ``width`` bytes, each backwards if asked."""
        if count > 0:
            target = self._blocks(offset, stride, count, width)
            blocks = source._blocks(source_offset, source_stride, count, width)
            if width and self.readonly:
                raise TypeError("cannot modify read-only memory")
            if width:
                target[...] = blocks[:, ::-1] if reverse else blocks

    def _blocks(self, offset: int, stride: int, count: int, width: int) -> NDArray[np.uint8]:
        for end in (offset, offset + (count - 1) * stride):
            self.view(end, width)
        return np.ndarray((count, width), np.uint8, self._view, offset, (stride, 1))

    def copy_runs(
        self,
        origin: int,
        packed: "Span",
        base: int,
        table: "Span",
        first: int,
        stop: int,
        unpack: bool,
    ) -> int:
        """Copy rows ``first`` to ``stop`` of ``table`` to or from ``packed``. Return the next row.

        A row is two words: a run's offset from ``origin``, and its packed offset from ``base``. The
        run ends where the next row's begins. A row with a negative offset ends the copy early.
        """
        for row in range(first, stop):
            offset, start = table.word(16 * row), table.word(16 * row + 8)
            if offset < 0:
                return row
            nbytes = table.word(16 * row + 24) - start
            if unpack:
                self.write(origin + offset, packed, base + start, nbytes)
            else:
                packed.write(base + start, self, origin + offset, nbytes)
        return stop

    def word(self, offset: int) -> int:
        """The signed 64-bit integer at a byte offset."""
        return self.view(offset, 8).cast("q")[0]

    def set_word(self, offset: int, value: int) -> None:
        """Store a signed 64-bit integer at a byte offset."""
        self.view(offset, 8).cast("q")[0] = value

    def overlaps(self, other: "Span") -> bool:
        """Whether the two spans share a byte."""
        return np.may_share_memory(np.asarray(self._view), np.asarray(other._view))

    def combine(
        self,
        offset: int,
        left: "Span",
        left_offset: int,
        right: "Span",
        right_offset: int,
        nbytes: int,
        kernel: int,
    ) -> bool:
        """Store ``left`` combined with ``right``, if there is such a kernel. Here there is none."""
        return False

    def convert(
        self, offset: int, source: "Span", source_offset: int, count: int, bfloat: bool, widen: bool
    ) -> None:
        """Store ``count`` float16 or bfloat16 numbers as float32, or round them the other way."""
        own, other = (4, 2) if widen else (2, 4)
        target = np.frombuffer(self.view(offset, count * own), f"u{own}")
        bits = np.frombuffer(source.view(source_offset, count * other), f"u{other}")
        if not bfloat:
            with np.errstate(all="ignore"):
                target.view(f"f{own}")[...] = bits.view(f"f{other}")
        elif widen:
            target[...] = bits.astype("u4") << 16
        else:
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            target[...] = np.where(np.isnan(bits.view("f4")), bits >> 16 | 0x40, rounded)


def _word(index: int) -> Any:
    return property(
        lambda words: words.word(8 * index), lambda words, value: words.set_word(8 * index, value)
    )


class Words(Span):
    """Seven signed 64-bit words of its own, which compiled code reaches as plain fields."""

    w0, w1, w2, w3, w4, w5, w6 = map(_word, range(7))

    def __new__(cls) -> Self:
        words = super().__new__(cls)
        words.hold(bytearray(7 * 8))
        return words

    def __init__(self) -> None:
        """``__new__`` is enough, as it is for the compiled class."""


def find_kernel(name: str, kind: str, itemsize: int, index: np.dtype[Any] | None = None) -> int:
    """The number of the `Span.combine` kernel that equals a numpy ufunc, or -1.

    ``maxloc`` and ``minloc`` take packed pairs of such a value and an ``index``.
    """
    return -1


def order_of(source: Any) -> int:
    """How an array's items lie in memory. An array that is in both orders is in C order."""
    if not issubclass(type(source), np.ndarray):
        return NOT_AN_ARRAY
    flags = np.asarray(source).flags
    return C_ORDER if flags.c_contiguous else FORTRAN_ORDER if flags.f_contiguous else STRIDED


def number_of(array: NDArray[Any]) -> int:
    """The ``dtype.num`` of an array of native numbers, or -1."""
    dtype = array.dtype
    return dtype.num if dtype.kind in "biufc" and dtype.isnative and dtype.isbuiltin != 2 else -1


def dtype_of(array: NDArray[Any]) -> np.dtype[Any]:
    """``array.dtype``."""
    return array.dtype


def ndim_of(array: NDArray[Any]) -> int:
    """``array.ndim``."""
    return array.ndim


def length_along(array: NDArray[Any], axis: int) -> int:
    """``array.shape[axis]``."""
    return int(array.shape[axis])


def stride_along(array: NDArray[Any], axis: int) -> int:
    """``array.strides[axis]``."""
    return array.strides[axis]


def shape_code(array: NDArray[Any]) -> int:
    """A hash of the shape, or 0 for a flat array."""
    return hash(array.shape) | 1 if array.ndim > 1 else 0


def count_of(value: Any) -> int:
    """A Python or numpy integer from 0 to below 2**62, as an ``int``. For anything else, -1."""
    is_integer = type(value) is int or (isinstance(value, np.integer) and value.dtype.kind != "m")
    return int(value) if is_integer and 0 <= int(value) < 1 << 62 else -1
