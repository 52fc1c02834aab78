"""`Span` on memoryviews, for an installation without a compiler. ``memory.pyx`` shadows it."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray


class Span:
    """A run of bytes in another object's memory, which it keeps alive."""

    def __init__(self, owner: object = None) -> None:
        self.hold(b"" if owner is None else owner)

    def hold(self, owner: Any) -> None:
        """Cover all of a C-contiguous buffer."""
        view = memoryview(owner)
        self._view = view.cast("B") if view.nbytes else memoryview(bytearray())
        self.nbytes = view.nbytes
        self.readonly = view.readonly

    def release(self) -> None:
        """Cover nothing, and let go of the memory."""
        self.hold(bytearray())

    def hold_numbers(self, array: NDArray[Any]) -> int:
        """Cover a flat, contiguous array of native numbers and return its ``dtype.num``.

        Any other array is left alone, with the answer -1.
        """
        return -1 if array.ndim > 1 else self.hold_block(array)

    def hold_block(self, array: NDArray[Any]) -> int:
        """As `hold_numbers`, for a C-contiguous array of any shape."""
        dtype = array.dtype
        if not (dtype.kind in "biufc" and dtype.isnative and array.flags.c_contiguous):
            return -1
        self.hold(array.reshape(-1).view(np.uint8))
        return dtype.num

    def hold_extent(self, array: NDArray[Any]) -> int:
        """Cover any array from its lowest byte to its highest. Return where its first item is."""
        if not array.nbytes:
            self.release()
            return 0
        array = np.atleast_1d(array)
        reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
        extent = sum(map(abs, reaches)) + array.itemsize
        self.hold(as_strided(lowest.reshape(1).view(np.uint8), (extent,), (1,)))
        return -sum(reach for reach in reaches if reach < 0)

    def allocate(self, nbytes: int) -> None:
        """Cover new memory, whose contents are undefined."""
        self.hold(np.empty(nbytes, np.uint8))

    def freeze(self) -> None:
        """Become read-only."""
        self._view, self.readonly = self._view.toreadonly(), True

    def narrow(self, source: "Span", offset: int, nbytes: int) -> None:
        """Cover a part of ``source``, which may be this span."""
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


def _word(index: int) -> Any:
    return property(
        lambda words: words.word(8 * index), lambda words, value: words.set_word(8 * index, value)
    )


class Words(Span):
    """Seven signed 64-bit words of its own, which compiled code reaches as plain fields."""

    w0, w1, w2, w3, w4, w5, w6 = map(_word, range(7))

    def __init__(self) -> None:
        self.hold(bytearray(7 * 8))


def find_kernel(ufunc_name: str, kind: str, itemsize: int) -> int:
    """The number of the `Span.combine` kernel that equals a numpy ufunc, or -1."""
    return -1
