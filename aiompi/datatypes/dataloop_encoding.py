"""A datatype's layout as bytes, for a one-sided target that applies it to its own memory.

The origin sends the result of `describe`. The target calls `rebuild`, which rejects malformed
input, and then `aiompi.datatypes.buffers.place`, which checks the bounds. A layout whose dataloop
is ``overlapping`` can't be written to.

A description has at most `LONGEST` bytes. Rebuilding takes time and memory in proportion to its
length, and copying in proportion to the bytes copied.
"""

from typing import Any

import msgpack

from aiompi.datatypes.dataloop import (
    EMPTY,
    Dataloop,
    ItemLayout,
    StructLoop,
    VectorLoop,
    check_range,
)
from aiompi.datatypes.dataloop_builder import DEEPEST, loop, run, sequence
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError

LONGEST = 64 << 20
RUN, LOOP, SEQUENCE = range(3)


def describe(item_layout: ItemLayout) -> bytes:
    """The extent, the element code, and each node once, after the nodes that it uses."""
    nodes: list[list[Any]] = []
    numbers: dict[Dataloop, int] = {}

    def number(node: Dataloop) -> int:
        if node not in numbers:
            fields: list[Any]
            if isinstance(node, VectorLoop):
                fields = [LOOP, node.low, node.count, node.stride, number(node.body)]
            elif isinstance(node, StructLoop):
                fields = [SEQUENCE, node.low, node.offsets, list(map(number, node.rows))]
            else:
                fields = [RUN, node.low, node.size, int(not node.contiguous)]
            numbers[node] = len(nodes)
            nodes.append(fields)
        return numbers[node]

    if item_layout.dataloop.size:
        number(item_layout.dataloop)
    description: bytes = msgpack.packb([item_layout.extent, item_layout.element, nodes])
    if len(description) > LONGEST:
        raise ArgumentValueError(
            f"the datatype takes {len(description)} bytes to describe; the limit is {LONGEST}",
            ErrorClass.TYPE,
        )
    return description


def rebuild(description: bytes) -> ItemLayout:
    """The layout that `describe` gave, or an `MPIError` for anything else."""
    try:
        _require(len(description) <= LONGEST, f"it has more than {LONGEST} bytes")
        fields: Any = msgpack.unpackb(description)
        extent, element, nodes = fields
        check_range(*_integers([extent]))
        _require(0 <= _integers([element])[0] < 1 << 31, "its element code is out of range")
        made: list[Dataloop] = []
        for kind, *arguments in nodes:
            made.append(_node(kind, arguments, made))
            _require(made[-1].depth <= DEEPEST, "it is nested too deeply")
        return ItemLayout(made[-1] if made else EMPTY, extent, element)
    except (ValueError, TypeError, IndexError, msgpack.UnpackException) as error:
        raise MPIError(f"a malformed datatype description: {error}", ErrorClass.TYPE) from None


def _node(kind: Any, arguments: list[Any], made: list[Dataloop]) -> Dataloop:
    if kind == RUN:
        low, size, reverse = _integers(arguments)
        _require(size > 0, "a run is empty")
        return run(low, size, bool(reverse))
    if kind == LOOP:
        low, count, stride, body = _integers(arguments)
        _require(count > 1, "a loop has fewer than two iterations")
        return loop(low, count, stride, made[body])
    _require(kind == SEQUENCE, "a node is of no known kind")
    low, offsets, rows = arguments
    lows = _integers([low + offset for offset in _integers(offsets)])
    return sequence(lows, [made[row] for row in _integers(rows)])


def _integers(values: Any) -> list[int]:
    _require(all(type(value) is int for value in values), "a number is no integer")
    return list(values)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
