"""The part of the conformance suite for ``remote.py``, and for copies that need polls."""

import random

import numpy as np
import pytest

from aiompi.leaf.memory import Span

from .fabrics import FABRICS, RIGS


def fabrics_without(*disabled):
    """The rigs in which none of these features is turned off."""
    return [
        each
        for each in FABRICS
        if not set(disabled) & set(RIGS[each.values[0]].get("ofi_disable", ()))
    ]


with_rma = pytest.mark.parametrize("name", fabrics_without("rma"))
with_atomics = pytest.mark.parametrize(
    "name",
    [
        each
        for each in fabrics_without("rma", "atomics")
        if RIGS[each.values[0]]["ofi_provider"] != "tcp"
    ],
)
with_copies = pytest.mark.parametrize(
    "name", [each for each in FABRICS if not each.values[0].endswith("minimal")]
)
DATA = random.Random(1).randbytes(100_001)
UFUNCS = {
    "MIN": np.minimum,
    "MAX": np.maximum,
    "SUM": np.add,
    "PROD": np.multiply,
    "LOR": np.logical_or,
    "LAND": np.logical_and,
    "LXOR": np.logical_xor,
    "BOR": np.bitwise_or,
    "BAND": np.bitwise_and,
    "BXOR": np.bitwise_xor,
    "NO_OP": lambda old, _: old,
    "REPLACE": lambda _, new: new,
}


def share(rig, memory):
    """Both links of a vc, ``memory`` as exposed at its far end, and as reached from the near."""
    there, back = rig.pair()
    region = back.end.transport.expose(Span(memory))
    return there, back, region, there.end.transport.reach(there.vc, region.key)


def outcome(link, call, *arguments):
    """Make one call on a remote region, and return what its ``done`` is told."""
    told = []
    call(*arguments, lambda failure: told.append((failure, link.end.polling)))
    link.end.rig.until(lambda: told)
    link.end.rig.settle()
    ((failure, polling),) = told
    assert polling
    return failure


@with_rma
def test_writes_and_reads_of_every_size_touch_just_their_bytes(rig):
    memory = bytearray(len(DATA) + 20)
    there, back, _, remote = share(rig, memory)
    for size in 0, 1, 4095, 4096, 4097, len(DATA):
        memory[:] = bytes(len(memory))
        assert outcome(there, remote.write, 7, Span(DATA[:size])) is None
        assert memory == bytes(7) + DATA[:size] + bytes(len(memory) - 7 - size)
        assert outcome(there, remote.read, 6, Span(result := bytearray(size))) is None
        assert result == memory[6 : 6 + size]
    assert back.calls == ["opened"]


@with_rma
def test_more_writes_than_a_provider_has_room_for_all_land(rig):
    memory, told = np.zeros(3000, np.int64), []
    _, _, _, remote = share(rig, memory)
    for index in range(len(memory)):
        remote.write(8 * index, Span(np.array([index])), told.append)
    rig.until(lambda: len(told) == len(memory))
    assert told == [None] * len(memory)
    assert memory.tolist() == list(range(len(memory)))


@with_rma
def test_nothing_stays_registered(rig):
    there, back, region, remote = share(rig, bytearray(len(DATA)))
    near, far = (link.end.transport.endpoint.regions for link in (there, back))
    before = len(near), len(far)
    assert outcome(there, remote.write, 0, Span(DATA)) is None
    region.close()
    assert (len(near), len(far)) == (before[0], before[1] - 1)


@with_rma
@pytest.mark.parametrize("ended_first", [True, False])
def test_a_transfer_with_a_peer_that_has_ended_fails_once(rig, ended_first):
    there, back, _, remote = share(rig, bytearray(len(DATA)))
    back.end.stop()
    if ended_first:
        rig.until(lambda: "closed" in there.calls)
    # "shm" reaches the memory itself, as the peer's process lives on here.
    may_succeed = not ended_first and rig.name.endswith("shm")
    assert outcome(there, remote.read, 0, Span(bytearray(len(DATA)))) or may_succeed


@with_atomics
def test_every_atomic_in_the_table_gives_what_numpy_does(rig):
    memory = np.zeros(64, np.uint8)
    there, _, _, remote = share(rig, memory)
    table = there.end.transport.atomics
    assert {("int64", "SUM"), ("float64", "MAX"), ("int32", "COMPARE_AND_SWAP")} <= table.keys()
    for element, op in table:
        old, operand = np.array([5, 0, 3], element), np.array([2, 7, 0], element)
        assert there.end.transport.atomic_limit(element, op) >= 3
        target, result = memory[16:].view(element)[:3], np.zeros_like(old)
        target[:] = old
        swaps = op == "COMPARE_AND_SWAP"
        compare = Span(np.array([5, 1, 3], element)) if swaps else None
        arguments = (16, element, op, Span(operand), compare, Span(result))
        assert outcome(there, remote.update, *arguments) is None
        expected = [2, 0, 0] if swaps else UFUNCS[op](old, operand).astype(element).tolist()
        assert (element, op, target.tolist()) == (element, op, expected)
        assert (element, op, result.tolist()) == (element, op, [5, 0, 3])
    assert there.end.transport.atomic_limit("float64", "BXOR") == 0
    assert there.end.transport.atomic_limit("float16", "SUM") == 0


@with_atomics
def test_the_largest_count_works_and_two_peers_lose_no_update(rig):
    target = rig.end()
    count = target.transport.atomic_limit("int64", "SUM")
    memory, told = np.zeros(count, np.int64), []
    region = target.transport.expose(Span(memory))
    links = [rig.connect(rig.end(), target)[0] for _ in range(2)]
    for link in links * 20:
        remote = link.end.transport.reach(link.vc, region.key)
        remote.update(0, "int64", "SUM", Span(np.arange(count)), None, None, told.append)
    rig.until(lambda: len(told) == 40)
    assert told == [None] * 40
    assert np.array_equal(memory, 40 * np.arange(count))


@pytest.mark.parametrize("name", ["tcp", *(e for e in FABRICS if e not in fabrics_without("rma"))])
def test_a_transport_without_remote_memory_says_so(rig):
    there, back = rig.pair()
    assert back.end.transport.expose(Span(bytearray(8))) is None
    assert there.end.transport.reach(there.vc, bytes(16)) is None
    assert there.end.transport.atomic_limit("int64", "SUM") == 0


def begin_copy(rig, source, target, **settings):
    there, back = rig.pair(**settings)
    sending = there.end.transport.offer_copy(there.vc, Span(source))
    there.send((bytes(56), b""))  # as the core's offer would
    rig.until(lambda: back.frames)
    receiving = back.end.transport.accept_copy(back.vc, sending.handle, len(source))
    receiving.aim(Span(target))
    return sending, receiving


def given_memory(rig):
    """What is registered beside the transports' own buffers."""
    regions = [each for end in rig.ends for each in end.transport.endpoint.regions.values()]
    return [each for each in regions if each.view.nbytes == len(DATA)]


both_ways = pytest.mark.parametrize("ofi_disable", [(), ("rma",)], ids=["reads", "tagged"])


def settings_for(rig, ofi_disable):
    disabled = {*RIGS[rig.name].get("ofi_disable", ()), *ofi_disable}
    return {"ofi_disable": tuple(disabled - {"tagged"} if "rma" in disabled else disabled)}


@with_copies
@both_ways
def test_a_huge_payload_is_copied_in_chunks_and_then_deregistered(rig, ofi_disable):
    target, ended = bytearray(len(DATA)), []
    sending, receiving = begin_copy(rig, DATA, target, **settings_for(rig, ofi_disable))
    assert receiving.notify(lambda: ended.append(receiving.copied()))
    rig.until(lambda: ended)
    assert (ended, target) == ([len(DATA)], DATA)
    receiving.release()
    sending.release()
    rig.until(lambda: not given_memory(rig))


@with_copies
@both_ways
def test_both_ends_of_a_copy_can_turn_to_other_memory_half_way(rig, ofi_disable):
    source, first, second = bytearray(DATA), bytearray(len(DATA)), bytearray(len(DATA))
    sending, receiving = begin_copy(rig, source, first, **settings_for(rig, ofi_disable))
    receiving.pause()
    sending.aim(Span(DATA))
    rig.until(lambda: not (receiving.in_flight() or sending.in_flight()))
    source[:] = bytes(len(DATA))
    done = receiving.copied()
    assert 0 < done < len(DATA)
    receiving.aim(Span(second))
    rig.until(lambda: receiving.copied() == len(DATA))
    assert first == DATA[:done] + bytes(len(DATA) - done)
    assert second == bytes(done) + DATA[done:]
