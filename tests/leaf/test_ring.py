"""The ring carries records whole and in order, and never reaches outside its memory."""

import mmap
import os
import random
import sys
from collections import deque

import pytest

from aiompi.leaf.memory import Span
from aiompi.leaf.shared import Ring, Word

SIZE = 1024
LONGEST = SIZE // 4
TRIMMED, SKIP = 1 << 31, (1 << 32) - 1


def stamp(position, length):
    return (position // 64 + 1) << 32 | length


class Ends:
    """Both ends of a ring. The default memory is a heap block, whose edges a sanitizer watches."""

    def __init__(self, memory=None, tail=None, header_size=8):
        self.memory = memory or Span(bytearray(SIZE))
        tail = tail or Word(Span(bytearray(8)), 0)
        self.producer, self.consumer = (Ring(self.memory, tail, header_size) for _ in range(2))
        self.header = Span(bytearray(header_size))

    def push(self, record):
        return self.producer.push(Span(record[0]), Span(b"pad" + record[1]), 3, len(record[1]))

    def peek(self):
        nbytes = self.consumer.peek(self.header)
        if nbytes < 0:
            return None
        payload = self.memory.read(self.consumer.payload_offset, nbytes)
        return self.header.read(0, self.header.nbytes), payload

    def pop(self):
        record = self.peek()
        self.consumer.pop()
        return record


def record(generator, header_size=8):
    nbytes = generator.choice([0, LONGEST, generator.randint(0, LONGEST)])
    return generator.randbytes(header_size), generator.randbytes(nbytes)


@pytest.mark.parametrize("header_size", [0, 8, 56, 128])
@pytest.mark.parametrize("share_of_pushes", [0.3, 0.5, 0.8])
def test_a_ring_agrees_with_a_queue_over_many_laps(header_size, share_of_pushes):
    generator, ends, model = random.Random(header_size), Ends(header_size=header_size), deque()
    for _ in range(3000):
        if generator.random() >= share_of_pushes:
            assert ends.pop() == (model.popleft() if model else None)
            continue
        new = record(generator, header_size)
        room = ends.producer.has_room(len(new[1]))
        assert ends.push(new) == room
        assert room or model, "an empty ring refused a record"
        if room:
            model.append(new)


def test_long_payloads_arrive_whichever_way_they_are_written():
    generator = random.Random(1)
    ends = Ends(Span(mmap.mmap(-1, 1 << 16)), header_size=56)
    for _ in range(100):
        sent = generator.randbytes(56), generator.randbytes(generator.randint(8192, 16384))
        assert ends.push(sent)
        assert ends.pop() == sent


def test_a_full_ring_refuses_untouched_until_a_record_is_popped():
    ends, small = Ends(), (b"a header", b"")
    assert [ends.push(small) for _ in range(16)] == [True] * 15 + [False]
    before = ends.memory.read(0, SIZE)
    assert ends.peek() == ends.peek() == small
    assert not ends.push(small)
    assert ends.memory.read(0, SIZE) == before
    ends.consumer.pop()
    ends.consumer.pop()  # with no peek before it, it takes nothing
    assert [ends.push(small), ends.push(small)] == [True, False]


@pytest.mark.parametrize("length", [SIZE - 64 - 16 + 1, SIZE, TRIMMED - 1, TRIMMED, SKIP - 1])
def test_a_stamp_that_reaches_outside_the_ring_is_an_error(length):
    ends = Ends()
    ends.push((b"a header", b""))
    ends.pop()
    ends.memory.set_word(64, stamp(64, length))
    with pytest.raises(ValueError, match="outside its ring"):
        ends.peek()


def test_skip_marks_lead_to_no_record_and_no_endless_loop():
    ends = Ends()
    ends.memory.set_word(0, stamp(0, SKIP))
    assert ends.peek() is None
    ends.memory.set_word(0, stamp(SIZE, SKIP))
    assert ends.peek() is None
    assert ends.peek() is None


def test_old_payload_that_imitates_a_stamp_is_not_taken_for_a_record():
    ends, small = Ends(), (b"a header", b"")
    forgery = bytes(48) + stamp(SIZE + 64, 0).to_bytes(8, sys.byteorder) + b"a forged"
    for each in [(b"a header", forgery), *[small] * (SIZE // 64 - 1)]:
        assert ends.push(each)
        assert ends.pop() == each
    assert ends.peek() is None


@pytest.mark.parametrize(("nbytes", "last", "fit"), [(16, 0, 15), (17, 0, 7), (16, 1, 7)])
def test_a_tiny_record_whose_header_ends_in_zeros_takes_one_line(nbytes, last, fit):
    ends, tiny = Ends(header_size=56), (b"h" * 40 + bytes(15) + bytes([last]), b"p" * nbytes)
    ends.header.write(0, Span(b"?" * 56), 0, 56)
    pushed = sum(ends.push(tiny) for _ in range(16))
    assert pushed in (fit - 1, fit)  # room is asked for before the record is trimmed
    assert [ends.pop() for _ in range(pushed + 1)] == [tiny] * pushed + [None]


@pytest.mark.parametrize(
    ("nbytes", "told", "fit"), [(0, 0, 15), (3, 3, 15), (8, 8, 15), (8, 7, 7), (9, 9, 7)]
)
def test_a_scalar_whose_header_repeats_its_length_takes_one_line(nbytes, told, fit):
    header = b"h" * 24 + told.to_bytes(8, sys.byteorder) + b"i" * 24
    ends, scalar = Ends(header_size=56), (header, b"p" * nbytes)
    pushed = sum(ends.push(scalar) for _ in range(16))
    assert pushed in (fit - 1, fit)
    assert [ends.pop() for _ in range(pushed + 1)] == [scalar] * pushed + [None]


@pytest.mark.parametrize(
    ("header", "offset", "nbytes", "error"),
    [
        (8, 0, LONGEST + 1, ValueError),
        (8, 0, -1, IndexError),
        (8, 299, 2, IndexError),
        (7, 0, 1, IndexError),
    ],
)
def test_a_bad_record_is_refused_and_leaves_no_trace(header, offset, nbytes, error):
    ends = Ends()
    with pytest.raises(error):
        ends.producer.push(Span(b"h" * header), Span(b"p" * 300), offset, nbytes)
    assert ends.memory.read(0, SIZE) == bytes(SIZE)


@pytest.mark.parametrize(("header", "error"), [(bytearray(7), IndexError), (bytes(8), TypeError)])
def test_a_peek_needs_room_for_the_header_and_loses_nothing(header, error):
    ends = Ends()
    ends.push((b"a header", b"payload"))
    with pytest.raises(error):
        ends.consumer.peek(Span(header))
    assert ends.pop() == (b"a header", b"payload")


@pytest.mark.parametrize(
    ("memory", "header_size", "error", "text"),
    [
        (bytearray(512), 8, ValueError, "power of two from 1024, not 512"),
        (bytearray(1536), 8, ValueError, "not 1536"),
        (bytearray(SIZE), 129, ValueError, "at most 128"),
        (memoryview(bytearray(SIZE + 1))[1:], 8, ValueError, "aligned"),
        (bytes(SIZE), 8, TypeError, "read-only"),
    ],
    ids=["small", "uneven", "long-header", "unaligned", "read-only"],
)
def test_unfit_memory_is_refused(memory, header_size, error, text):
    with pytest.raises(error, match=text):
        Ends(Span(memory), header_size=header_size)


@pytest.mark.ranks(2, timeout=30)
async def test_records_cross_between_two_running_processes(comm, shared_tmp_path):
    size, path, generator = 16 * SIZE, shared_tmp_path / "ring", random.Random(1)
    if comm.rank == 0:
        path.write_bytes(bytes(size + 8))
    await comm.barrier()
    with path.open("r+b") as file:
        shared, data = Span(mmap.mmap(file.fileno(), 0)), Span()
    data.narrow(shared, 0, size)
    ends = Ends(data, Word(shared, size))
    for _ in range(20_000):
        expected = record(generator)
        if comm.rank == 0:
            while not ends.push(expected):
                os.sched_yield()
        else:
            while (found := ends.pop()) is None:
                os.sched_yield()
            assert found == expected
