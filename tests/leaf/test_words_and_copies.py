"""Words are atomic between processes, and a copy across them moves just the range it was given."""

import errno
import mmap
import os

import pytest

from aiompi.leaf.memory import Span
from aiompi.leaf.shared import Word, address, allow_copies, copy_across


def test_a_word_returns_its_old_value_and_keeps_to_its_eight_bytes():
    memory = Span(bytearray(24))
    word = Word(memory, 8)
    assert [word.exchange(-1), word.add(1 << 62), word.add(-4)] == [0, -1, (1 << 62) - 1]
    assert word.load() == (1 << 62) - 5
    assert [memory.word(offset) for offset in (0, 8, 16)] == [0, word.load(), 0]


def test_a_word_keeps_its_memory_when_the_span_moves_on():
    owner = bytearray(8)
    memory = Span(owner)
    word = Word(memory, 0)
    memory.hold(b"")
    word.exchange(-1)
    assert owner == b"\xff" * 8
    with pytest.raises(BufferError):
        owner.clear()


@pytest.mark.parametrize(
    ("kind", "offset", "error"),
    [
        (bytearray, 4, ValueError),
        (bytearray, 16, IndexError),
        (bytearray, -8, IndexError),
        (bytes, 0, TypeError),
    ],
)
def test_a_word_needs_aligned_writable_memory(kind, offset, error):
    with pytest.raises(error):
        Word(Span(kind(16)), offset)


@pytest.mark.ranks(2)
async def test_two_processes_never_draw_the_same_number(comm, shared_tmp_path):
    path = shared_tmp_path / "word"
    if comm.rank == 0:
        path.write_bytes(bytes(8))
    await comm.barrier()
    with path.open("r+b") as file:
        word = Word(Span(mmap.mmap(file.fileno(), 0)), 0)
    await comm.barrier()
    drawn = [word.add(1) for _ in range(200_000)]
    assert sorted(await comm.allreduce(drawn)) == list(range(400_000))


@pytest.mark.ranks(2)
async def test_a_copy_moves_the_same_range_of_both_buffers_either_way(comm):
    allow_copies(os.getppid())
    owner = bytearray([b"abcdefgh", b"ABCDEFGH"][comm.rank])
    span = Span(owner)
    pid, there = await comm.sendrecv((os.getpid(), address(span)), 1 - comm.rank)
    if comm.rank == 0:
        copy_across(pid, span, there, 1, 2, True)
        copy_across(pid, span, there, 5, 3, False)
    await comm.barrier()
    assert owner == [b"abcdeFGH", b"AbcDEFGH"][comm.rank]


@pytest.mark.parametrize("outward", [True, False])
def test_a_copy_is_checked_against_this_ends_bounds(outward):
    here, there = Span(bytearray(8)), Span(bytearray(16))
    with pytest.raises(IndexError):
        copy_across(os.getpid(), here, address(there), 4, 5, outward)


def test_read_only_memory_can_be_a_copys_source_and_not_its_target():
    here, there = Span(b"constant"), Span(bytearray(8))
    with pytest.raises(TypeError, match="read-only"):
        copy_across(os.getpid(), here, address(there), 0, 8, False)
    copy_across(os.getpid(), here, address(there), 0, 8, True)
    assert there.read(0, 8) == b"constant"


def test_a_copy_that_stops_short_is_an_error(tmp_path):
    size = 2 * mmap.PAGESIZE
    with (tmp_path / "pages").open("w+b") as file:
        file.truncate(size)
        there = Span(mmap.mmap(file.fileno(), 0))
        file.truncate(mmap.PAGESIZE)
    with pytest.raises(OSError, match=os.strerror(errno.EFAULT)):
        copy_across(os.getpid(), Span(bytearray(size)), address(there), 0, size, False)
