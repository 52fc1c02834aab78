"""`View`: which bytes of a file a rank sees, and how its data are represented there."""

import zlib
from typing import Any

from aiompi._util.arguments import text
from aiompi.comm.environment import MAX_DATAREP_STRING
from aiompi.datatypes.base import DatatypeDefinition
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.dataloop_builder import repeat
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.predefined import BYTE
from aiompi.datatypes.typemap import TypeMap
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.io.blocks import LONG_ROW, Table, pattern_of
from aiompi.io.datarep import DATAREPS, ConvertedData, Datarep, UserData
from aiompi.io.fields import ViewFields

LARGEST_FILE = 1 << 61


class View(ViewFields):
    """The filetype, repeated from ``disp`` on.

    An offset counts the file's bytes. A position counts only the bytes that the view shows.
    """

    def __init__(self, disp: int, etype: Any, filetype: Any, datarep: Any, writable: bool) -> None:
        self.datarep_name = text(datarep, "datarep", MAX_DATAREP_STRING, ErrorClass.ARG)
        if self.datarep_name not in DATAREPS:
            raise ArgumentValueError(
                f"datarep is {datarep!r}; give one of {', '.join(DATAREPS)}",
                ErrorClass.UNSUPPORTED_DATAREP,
            )
        self.datarep_code = zlib.crc32(self.datarep_name.encode(errors="backslashreplace"))
        """A number by which ranks compare the names."""
        self.datarep: Datarep | None = DATAREPS[self.datarep_name]
        self.etype_size = self.typemap_of(etype, "etype").size
        tile = self.typemap_of(filetype, "filetype")
        etype._ready()
        filetype._ready()
        # The caller may free its handles.
        self.etype: DatatypeDefinition = etype._definition
        self.filetype: DatatypeDefinition = filetype._definition
        if not self.etype_size or tile.size % self.etype_size:
            raise ArgumentValueError(
                f"the filetype has {tile.size} bytes of data, which is not a whole number of "
                f"etypes of {self.etype_size} bytes"
            )
        dataloop = tile.dataloop
        # Repeats that would overlap the next one can't be part of a view.
        if tile.size and tile.extent >= dataloop.high - dataloop.low:
            count = max(1, LARGEST_FILE // max(tile.extent, tile.size))
            dataloop = repeat(dataloop, count, tile.extent)
        self.pattern = pattern = pattern_of(dataloop, {})
        if dataloop.low < 0 or not pattern.ascending or (writable and not pattern.disjoint):
            raise ArgumentValueError(
                "the filetype's displacements must be 0 or more and in ascending order, and its "
                "blocks may overlap only in a file that is opened with MODE_RDONLY",
                ErrorClass.IO,
            )
        self.disp, self.origin = disp, disp + dataloop.low
        """``origin`` is the offset of position 0."""
        self.size = pattern.size
        self.contiguous = pattern.runs == 1

    def has_types(self, etype: Any, filetype: Any, datarep: Any) -> bool:
        """Whether these arguments of ``Set_view`` are the ones that it was made from."""
        return (
            isinstance(etype, Datatype)
            and isinstance(filetype, Datatype)
            and etype._definition is self.etype
            and filetype._definition is self.filetype
            and type(datarep) is str
            and datarep == self.datarep_name
        )

    def moved_to(self, disp: int) -> "View":
        """The same view at another displacement. Its pattern may have taken long to make."""
        view = View.__new__(View)
        view.datarep_name, view.datarep_code = self.datarep_name, self.datarep_code
        view.etype, view.filetype, view.pattern = self.etype, self.filetype, self.pattern
        view.size, view.etype_size = self.size, self.etype_size
        view.contiguous, view.datarep = self.contiguous, self.datarep
        view.disp, view.origin = disp, disp + self.origin - self.disp
        return view

    def typemap_of(self, datatype: Any, what: str) -> TypeMap:
        """The layout that ``datatype`` has in the file."""
        if not isinstance(datatype, Datatype):
            raise ArgumentTypeError(
                f"{what} is {datatype!r}; give a Datatype such as aiompi.DOUBLE", ErrorClass.TYPE
            )
        definition = datatype._known()
        return definition.typemap if self.datarep is None else self.datarep.typemap_of(definition)

    def data_of(self, buffer: Buffer) -> UserData:
        """The buffer as the file holds it, or an argument error."""
        if self.datarep is None or not buffer.size:
            return UserData(buffer)
        return ConvertedData(buffer, buffer.datatype, self.datarep, Datatype._on(self.etype))

    def check_range(self, position: int, nbytes: int) -> None:
        """Raise unless the view has these positions."""
        if nbytes and position + nbytes > self.size:
            raise ArgumentValueError(
                f"the access would end at byte {position + nbytes} of a view that has {self.size}"
            )

    def offset_of(self, position: int) -> int:
        """Where the byte at ``position`` lies in the file."""
        return self.origin + self.pattern.offset_of(position)

    def position_of(self, offset: int) -> int:
        """How many of the view's bytes lie before ``offset``."""
        return self.pattern.position_of(max(0, offset - self.origin))

    def end_position(self, file_size: int) -> int:
        """The position of the first etype that starts at the end of the file or after it."""
        return -(-self.position_of(file_size) // self.etype_size) * self.etype_size

    def table(self, start: int, stop: int, base: int = 0) -> Table:
        """The blocks of a range of positions, which is not empty, with offsets from ``base``."""
        return self.pattern.table(start, stop, self.origin - base)

    def runs_in(self, nbytes: int) -> int:
        """About how many runs a range of this length has."""
        return nbytes and -(-nbytes * self.pattern.runs // self.size)

    def rows_in(self, nbytes: int) -> int:
        """About how many table rows a copy of this length works on. A short row counts its runs."""
        if self.pattern.rows * LONG_ROW > self.size:
            return self.runs_in(nbytes)
        return nbytes and -(-nbytes * self.pattern.rows // self.size)


ALL_BYTES = View(0, BYTE, BYTE, "native", True)
"""The view of a file that has just been opened."""
