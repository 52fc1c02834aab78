"""`DistArray.save` and `DistArray.load`: numpy's ``.npy`` format, through MPI-IO.

A file has a magic string, a version, the length of its header, the header as a Python literal, and
then the elements. Each call works on a duplicate of the communicator, because the number of its
collectives depends on what happens.
"""

import ast
import contextlib
import math
import os
import re
import stat
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

import aiompi as MPI
from aiompi._util.coroutine import call_coroutine
from aiompi._util.file_errors import file_error
from aiompi.darray.calls import ArgumentCheck, Pending, Tag
from aiompi.darray.distribution import Array, AxisMap, Distribution, as_tuple
from aiompi.darray.errors import BadTypeError, BadValueError, integers, with_call_and_rank
from aiompi.darray.local_part import LocalPart
from aiompi.darray.steps import in_thread

P = TypeVar("P", bound=LocalPart)

MAGIC = b"\x93NUMPY"
VERSIONS = {1: (2, "latin1"), 2: (4, "latin1"), 3: (4, "utf8")}
"""For each version, the bytes that hold the header's length, and the header's encoding."""
ALIGNMENT = 64
GROWTH_DIGITS = 21
"""numpy leaves room for the first axis to grow to this many digits."""
LONGEST_HEADER = 16 << 20
LONG_SUFFIX = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(\d)L""")
"""Under Python 2, numpy could write a length as ``10L``. Strings are matched to be skipped."""
LONGEST_STEM = 200
"""The bytes of a name that go into that of the temporary file, which may have 255."""


class Header(NamedTuple):
    """What a file says about its array."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool


def encode_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """All that comes before the elements, in the lowest version that can hold it."""
    text = f"{{'descr': {dtype_to_descr(dtype)!r}, 'fortran_order': False, 'shape': {shape!r}, }}"
    text += " " * (GROWTH_DIGITS - len(str(shape[0])) if shape else 0)
    for version, (width, encoding) in VERSIONS.items():
        with contextlib.suppress(UnicodeEncodeError, OverflowError):
            body, start = text.encode(encoding), MAGIC + bytes([version, 0])
            body += b" " * (ALIGNMENT - (len(start) + width + len(body) + 1) % ALIGNMENT) + b"\n"
            return start + len(body).to_bytes(width, "little") + body
    raise BadValueError(f"no version of the .npy format can describe {dtype}")


def parse_header(text: bytes, encoding: str) -> Header:
    """The header, or a `ValueError`."""
    try:
        fields = ast.literal_eval(LONG_SUFFIX.sub(r"\1\2", text.decode(encoding)))
        shape, fortran_order = fields["shape"], fields["fortran_order"]
        valid = type(shape) is tuple and all(type(each) is int and each >= 0 for each in shape)
        if not (valid and type(fortran_order) is bool and len(fields) == len(Header._fields)):
            raise ValueError("a field is invalid")
        dtype = descr_to_dtype(fields["descr"])
        if dtype.subdtype is not None:
            raise ValueError("the dtype is an array")
    except Exception as error:  # the parser and numpy each refuse in ways of their own
        raise ValueError(f"its header {text[:200].rstrip()!r} is malformed") from error
    return Header(dtype, shape, fortran_order)


def filetype_of(itemsize: int, maps: tuple[AxisMap, ...], rank: int) -> MPI.Datatype:
    """The part of a file that ``rank`` has. ``maps`` divide the axes, from the slowest on."""
    datatype = MPI.BYTE.Create_contiguous(itemsize)
    for axis in reversed(maps):
        part = axis.part_of(rank)
        if axis.bounds:
            where = [axis.extent(part)], [axis.bounds[part]]
            datatype = datatype.Create_subarray([axis.length], *where)
        else:
            how = [MPI.DISTRIBUTE_CYCLIC], [axis.run], [axis.parts]
            datatype = datatype.Create_darray(axis.parts, part, [axis.length], *how)
    return datatype.Commit()


def bytes_of(local: Array, fortran_order: bool = False) -> list[Any]:
    """A buffer spec for the bytes of a C-contiguous array, with its elements in the given order."""
    if not local.nbytes:
        return [None, 0, MPI.BYTE]
    memory = np.ndarray(local.nbytes, np.uint8, local.reshape(-1).view(f"V{local.itemsize}"))
    if not fortran_order:
        return [memory, MPI.BYTE]
    datatype = MPI.BYTE.Create_contiguous(local.itemsize)
    for length, stride in zip(local.shape, local.strides, strict=True):
        datatype = datatype.Create_hvector(length, 1, stride)
    return [memory, 1, datatype.Commit()]


def checked_path(path: Any) -> str:
    """``path`` as a str."""
    name = os.fsdecode(path)
    if not os.path.basename(name) or "\0" in name:
        raise BadValueError(f"path is {name!r}; give a file name")
    # `File.Open` would take a beginning such as "nfs:" for the name of a driver.
    return os.path.join(os.curdir, name) if ":" in name else name


def create_temporary(path: str, header: bytes, made: list[str]) -> tuple[str, str]:
    """Return the file that ``path`` leads to, and a new one beside it that holds ``header``."""
    target = os.path.realpath(path)
    old = os.stat(target) if os.path.exists(target) else None
    if old is not None:
        if not stat.S_ISREG(old.st_mode):
            raise MPI.MPIError("it exists, and is no regular file", MPI.ERR_BAD_FILE)
        os.close(os.open(target, os.O_WRONLY))  # a rename would ignore its permissions
    folder, name = os.path.split(target)
    stem = os.fsencode(name)[:LONGEST_STEM].decode(errors="ignore")
    temporary = os.path.join(folder, f"{stem}.{os.urandom(6).hex()}.tmp")
    with open(temporary, "xb") as file:
        made.append(temporary)
        if old is not None:
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
        file.write(header)
    return target, temporary


def replace(temporary: str, target: str) -> None:
    """Rename, and force the new name to the disk."""
    os.replace(temporary, target)
    # The file is in place, even if its folder can't be read or synchronized.
    with contextlib.suppress(OSError):
        folder = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def remove(paths: list[str]) -> None:
    """Remove the files that still exist."""
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)


async def on_rank_0(comm: MPI.Intracomm, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``function`` in a thread of rank 0. Every rank gets its result, or raises its error."""
    outcome = None
    if comm.rank == 0:
        try:
            result = await in_thread(function, *arguments)
            outcome = MPI.SUCCESS, [os.fsencode(each) for each in result or ()]
        except (OSError, MPI.MPIError) as failure:
            error = file_error("on rank 0", failure)
            outcome = int(error.error_code), [os.fsencode(str(error))]
    code, texts = await comm.bcast(outcome)
    if code != MPI.SUCCESS:
        raise MPI.MPIError(os.fsdecode(texts[0]), code)
    return [os.fsdecode(each) for each in texts]


def save(array: LocalPart, path: Any, tag: Tag) -> Pending[None]:
    """Implements `DistArray.save`."""
    check = ArgumentCheck(array.comm, "save", tag)
    duplicating = array.comm.Dup(tag=tag)
    header = b""

    async def prepare() -> tuple[str, None]:
        nonlocal path, header
        path = checked_path(path)
        if array.dtype.hasobject:
            raise BadTypeError(f"the elements of {array.dtype} have no fixed size in a file")
        header = encode_header(array.dtype, array.shape)
        return f"on {array._describe()} to {path!r}", None

    async def body() -> None:
        await check.run(prepare)
        comm = await duplicating
        made: list[str] = []
        try:
            target, temporary = await on_rank_0(comm, create_temporary, path, header, made)
            made.append(temporary)  # on every rank, since rank 0 may die
            await write_elements(comm, temporary, len(header), array)
            await on_rank_0(comm, replace, temporary, target)
        except BaseException as error:
            # All ranks raise a plain `MPIError` together. After any other, some may still wait.
            if type(error) is not MPI.MPIError:
                with contextlib.suppress(MPI.MPIError):
                    comm.Revoke()
            if isinstance(error, MPI.MPIError):
                error.args = (f"save({path!r}): {error}",)
            if not isinstance(error, GeneratorExit):
                await in_thread(remove, made)
            raise
        comm.Free()

    return call_coroutine("save", body, check.close, duplicating.close)


async def write_elements(comm: MPI.Intracomm, path: str, start: int, array: LocalPart) -> None:
    """Write all the elements from byte ``start`` on, and force them to the disk."""
    distribution, local = array.distribution, array.local
    async with await MPI.File.Open(comm, path, MPI.MODE_WRONLY) as file:
        if array.size * local.itemsize:
            filetype = filetype_of(local.itemsize, distribution._maps, comm.rank)
            await file.Set_view(start, MPI.BYTE, filetype)
            is_first_replica = distribution._replica_of(comm.rank) == 0
            await file.Write_all(bytes_of(local) if is_first_replica else None)
        await file.Sync()


async def read_header(file: MPI.File) -> tuple[Header, int]:
    """The header, and where the elements start. Raises `ValueError` for a file that won't do."""
    size, start = await file.Get_size(), bytearray(len(MAGIC) + 6)
    await file.Read_at_all(0, start)
    if not start.startswith(MAGIC):
        raise ValueError("it is no .npy file")
    major, minor = start[len(MAGIC) : len(MAGIC) + 2]
    if major not in VERSIONS or minor:
        raise ValueError(f"it has version {major}.{minor} of the .npy format, which is unknown")
    width, encoding = VERSIONS[major]
    offset = len(MAGIC) + 2 + width
    length = int.from_bytes(start[offset - width : offset], "little")
    if offset + length > size:
        raise ValueError(f"it is truncated: it has {size} bytes, and ends in its header")
    if length > LONGEST_HEADER:
        raise ValueError(f"its header has {length} bytes; the limit is {LONGEST_HEADER}")
    text = bytearray(length)
    await file.Read_at_all(offset, text)
    header = parse_header(bytes(text), encoding)
    if header.dtype.hasobject:
        raise ValueError("it holds pickled Python objects, whose size is not fixed")
    needed = offset + length + math.prod(header.shape) * header.dtype.itemsize
    if needed > size:
        raise ValueError(f"it is truncated: it has {size} bytes, but its array needs {needed}")
    return header, offset + length


def load(
    cls: type[P], comm: MPI.Intracomm, path: Any, layout: Any, grid: Any, tag: Tag
) -> Pending[P]:
    """Implements `DistArray.load`."""
    check = ArgumentCheck(comm, "load", tag)
    duplicating = comm.Dup(tag=tag)

    async def prepare() -> tuple[str, None]:
        nonlocal path
        path = checked_path(path)
        lengths = None if grid is None else integers(grid, "grid", 1)
        shown = layout if layout is None or isinstance(layout, Distribution) else as_tuple(layout)
        return f"of {path!r} with layout {shown} and grid {lengths}", None

    def allocate(header: Header) -> P:
        distribution = layout
        if not isinstance(layout, Distribution):
            distribution = Distribution(header.shape, layout, comm.size, grid)
        elif (layout.shape, layout.ranks) != (header.shape, comm.size):
            raise ValueError(f"{layout} is not for its shape {header.shape} on {comm.size} ranks")
        shape = distribution.local_shape(comm.rank)
        return cls(comm, distribution, np.ndarray(shape, header.dtype))

    async def body() -> P:
        await check.run(prepare)
        private = await duplicating
        async with await MPI.File.Open(private, path) as file:
            private.Free()
            try:
                header, start = await read_header(file)
                array = allocate(header)
            except (ValueError, TypeError) as error:
                raise with_call_and_rank(error, f"load({path!r})", comm.rank) from error.__cause__
            if array.size * header.dtype.itemsize:
                maps = array.distribution._maps[:: -1 if header.fortran_order else 1]
                await file.Set_view(
                    start, MPI.BYTE, filetype_of(header.dtype.itemsize, maps, comm.rank)
                )
                status = MPI.Status()
                await file.Read_all(bytes_of(array.local, header.fortran_order), status)
                if status.count != array.local.nbytes:
                    raise MPI.MPIError(f"load({path!r}): the file became shorter", MPI.ERR_IO)
        return array

    return call_coroutine("load", body, check.close, duplicating.close)
