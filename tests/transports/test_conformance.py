"""What every transport promises in ``table.py``. "unix" is the plug-in beside these tests."""

import random

import msgpack
import pytest

from aiompi.transports.table import POLL_IN, POLL_OUT, WHOLE_FRAME

from .fabrics import FABRICS
from .rig import ALL, BETWEEN_RANKS, descriptors, frame

everywhere = pytest.mark.parametrize("name", ALL)
between_ranks = pytest.mark.parametrize("name", BETWEEN_RANKS)


def crossed(names, argument, values, on_fabric):
    """Each of ``names`` with each of ``values``; libfabric, slow to open, with the first few."""
    cases = [
        pytest.param(*case.values, value, marks=case.marks)
        for case in (pytest.param(name) if isinstance(name, str) else name for name in names)
        for value in (values[:on_fabric] if case in FABRICS else values)
    ]
    return pytest.mark.parametrize(("name", argument), cases)


def assert_carries(rig, sender, receiver, frames):
    before = len(receiver.frames)
    sender.send(*frames)
    rig.until(lambda: len(receiver.frames) >= before + len(frames))
    assert receiver.frames[before:] == frames


def assert_works(rig, there, back):
    assert_carries(rig, there, back, [frame(1, 10)])
    assert_carries(rig, back, there, [frame(2, 10)])


@everywhere
def test_a_card_survives_msgpack_and_both_ends_agree_on_it(rig):
    one, other = rig.two_ends()
    assert msgpack.unpackb(msgpack.packb(one.card)) == one.card
    assert one.transport.reaches(other.card)
    assert other.transport.reaches(one.card)


@everywhere
def test_frames_arrive_once_and_in_order_both_ways(rig):
    there, back = rig.pair()
    sizes = random.Random(1).choices([0, 1, 8, 63, 64, 65, 500, 1024], k=600)
    frames = [frame(number, size) for number, size in enumerate(sizes)]
    assert_carries(rig, there, back, frames)
    assert_carries(rig, back, there, frames[::-1])


@crossed(ALL, "ring_size", [4096, 5000, 1 << 18], on_fabric=1)
def test_every_size_up_to_the_largest_arrives(rig, ring_size):
    there, back = rig.pair(ring_size=ring_size)
    largest = there.end.transport.max_payload
    edges = {(1 << power) + step for power in range(19) for step in (-1, 0, 1)}
    sizes = [*sorted(size for size in edges if size < largest), largest, largest, 0]
    assert_carries(rig, there, back, [frame(size, size) for size in sizes])


@everywhere
def test_a_frame_up_to_the_whole_frame_limit_comes_in_one_piece(rig):
    there, back = rig.pair(ring_size=1 << 18)
    back.lands = True
    size = min(WHOLE_FRAME, there.end.transport.max_payload)
    assert_carries(rig, there, back, [frame(number, size) for number in range(20)])
    assert back.pieces == [size] * 20


@everywhere
@pytest.mark.parametrize("lands", [True, False])
def test_the_longest_frames_arrive_whether_or_not_the_core_lands_them(rig, lands):
    there, back = rig.pair()
    back.lands = lands
    sizes = [there.end.transport.max_payload] * 3 + [5, 0]
    assert_carries(rig, there, back, [frame(*each) for each in enumerate(sizes * 3)])
    assert ("landed" in back.calls) == (lands and sizes[0] > WHOLE_FRAME)


@everywhere
def test_a_full_vc_refuses_then_says_when_there_is_room(rig):
    there, back = rig.pair()
    taken, refused = there.fill()
    assert taken
    assert "writable" not in there.calls
    rig.until(lambda: "writable" in there.calls)
    there.send(refused, frame(0, 3))
    assert not there.vc.partly_sent
    rig.until(lambda: len(back.frames) == len(taken) + 2)
    assert back.frames == [*taken, refused, frame(0, 3)]


@pytest.mark.parametrize("name", ["tcp"])
def test_a_frame_taken_in_part_goes_on_where_it_stopped(rig):
    there, back = rig.pair(slice_size=16 << 20)
    huge = frame(1, 16 << 20)
    back.lands = True
    assert not there.offer(huge)
    assert there.vc.partly_sent
    assert_carries(rig, there, back, [huge, frame(2, 7)])


@pytest.mark.parametrize("name", [name for name in ALL if name not in FABRICS])
def test_a_frame_that_was_taken_needs_nothing_more_from_its_sender(rig):
    there, back = rig.pair()
    taken, _ = there.fill()
    rig.until(lambda: len(back.frames) == len(taken), [back.end])
    assert back.frames == taken


@everywhere
def test_frames_move_without_control_polls(rig):
    there, back = rig.pair()
    there.send(frame(1, 10))
    while not back.frames:
        assert not back.end.transport.arm() or back.end.is_woken()
        # A provider's own thread may first report the end of what the vc sent as it opened.
        assert back.end.poll(POLL_IN | POLL_OUT)
        assert back.frames or rig.name.endswith("sockets")
    assert back.frames == [frame(1, 10)]


@everywhere
def test_a_link_may_answer_from_within_a_delivery(rig):
    there, back = rig.pair()
    answers = [frame(3, 30), frame(2, 20)]
    back.on_frame = lambda: answers and back.offer(answers.pop())
    there.send(frame(1, 10), frame(1, 10))
    rig.until(lambda: frame(3, 30) in there.frames)
    assert there.frames[-2:] == [frame(2, 20), frame(3, 30)]


@everywhere
def test_an_idle_transport_lets_its_rank_sleep(rig):
    there, back = rig.pair()
    assert_works(rig, there, back)
    rig.settle()
    assert not back.end.poll()
    assert back.end.transport.arm()


@everywhere
def test_a_frame_wakes_a_sleeping_rank_every_time(rig):
    there, back = rig.pair()
    for number in range(1, 50):
        rig.settle()
        assert back.end.transport.arm()
        there.send(frame(number, 100))
        assert back.end.is_woken()
        back.end.transport.disarm()
        rig.until(lambda number=number: len(back.frames) == number)


@everywhere
def test_a_frame_that_comes_just_before_arming_is_not_slept_through(rig):
    there, back = rig.pair()
    rig.settle()
    there.send(frame(1, 100))
    assert not back.end.transport.arm() or back.end.is_woken()


@between_ranks
@pytest.mark.parametrize("armed_first", [True, False])
def test_room_wakes_a_sender_that_was_refused(rig, armed_first):
    there, back = rig.pair()
    taken, _ = there.fill()
    asleep = armed_first and there.end.transport.arm()
    rig.until(lambda: len(back.frames) == len(taken), [back.end])
    if asleep or there.end.transport.arm():
        assert there.end.is_woken()
    rig.until(lambda: "writable" in there.calls, [there.end])


@between_ranks
def test_a_connect_wakes_a_sleeping_rank(rig):
    caller, listener = rig.two_ends()
    assert listener.transport.arm()
    caller.call(listener)
    assert listener.is_woken()


@crossed(BETWEEN_RANKS, "seed", range(20), on_fabric=2)
def test_ends_that_connect_to_each_other_at_once_share_one_vc(rig, seed):
    one, other = rig.two_ends()
    generator = random.Random(seed)
    steps = [
        lambda: one.to(other).vc or one.call(other),
        lambda: other.to(one).vc or other.call(one),
        *[one.poll, other.poll] * 2,
    ]
    for step in [*generator.sample(steps, 6), *generator.choices(steps, k=6)]:
        step()
    there, back = one.to(other), other.to(one)
    rig.until(lambda: there.calls and back.calls)
    rig.settle()
    assert there.calls == back.calls == ["opened"]
    assert_works(rig, there, back)


@between_ranks
def test_a_full_vc_does_not_hold_up_another(rig):
    hub, deaf, lively = rig.end(), rig.end(), rig.end()
    stuck, _ = rig.connect(hub, deaf)
    there, back = rig.connect(lively, hub)
    stuck.fill()
    there.send(frame(1, 10))
    back.send(frame(2, 10))
    rig.until(lambda: there.frames and back.frames, [hub, lively])
    assert (back.frames, there.frames) == ([frame(1, 10)], [frame(2, 10)])


@between_ranks
def test_a_card_from_outside_the_job_connects_too(rig):
    caller, root = rig.two_ends()
    there, back = caller.to(root), root.to(caller)
    caller.transport.connect_to_root(there)
    rig.until(lambda: there.calls and back.calls)
    assert_works(rig, there, back)


@everywhere
def test_terminating_loses_no_frame(rig):
    there, back = rig.pair()
    taken, _ = there.fill()
    there.end.transport.vc_terminate(there.vc)
    rig.until(lambda: "closed" in there.calls and "closed" in back.calls)
    assert back.frames == taken


@between_ranks
def test_terminating_loses_no_frame_though_the_peer_goes_on_sending(rig):
    there, back = rig.pair()
    taken, _ = there.fill()
    there.end.transport.vc_terminate(there.vc)
    back.on_frame = lambda: back.blocked or back.offer(frame(0, 100))
    there.end.ring_alarms()
    back.on_frame()
    rig.until(lambda: "closed" in there.calls)
    there.end.stop()
    rig.until(lambda: "closed" in back.calls)
    assert back.frames == taken


@between_ranks
def test_ends_that_terminate_at_once_both_close(rig):
    links = rig.pair()
    for link in links:
        link.fill()
        link.end.transport.vc_terminate(link.vc)
    rig.until(lambda: all("closed" in link.calls for link in links))


@between_ranks
def test_the_end_of_a_peer_wakes_us_and_follows_its_last_frame(rig):
    there, back = rig.pair(ring_size=1 << 16)
    frames = [frame(number, 1) for number in range(150)]
    rig.settle()
    assert back.end.transport.arm()
    there.send(*frames)
    there.flush()
    there.end.stop()
    assert back.end.is_woken()
    rig.until(lambda: "closed" in back.calls)
    assert back.frames == frames
    assert not back.vc.open


@between_ranks
def test_sending_to_a_peer_that_has_ended_raises_nothing(rig):
    there, back = rig.pair()
    back.send(frame(1, 10))
    back.flush()
    back.end.stop()
    there.fill()
    rig.until(lambda: "closed" in there.calls)
    # As the manual says, a provider may drop what it had not yet read when a send fails.
    assert there.frames == [frame(1, 10)] or (rig.on_fabric and not there.frames)


@between_ranks
def test_a_connect_to_a_peer_that_ends_instead_of_answering_closes(rig):
    caller, listener = rig.two_ends()
    link = caller.call(listener)
    caller.transport.vc_terminate(link.vc)
    listener.stop()
    rig.until(lambda: link.calls)
    assert link.calls == ["closed"]


@everywhere
def test_a_vc_destroyed_during_a_delivery_is_not_called_again(rig):
    there, back = rig.pair()
    there.fill()
    calls = []

    def destroy():
        back.end.transport.vc_destroy(back.vc)
        calls.extend(back.calls)

    back.on_frame = destroy
    rig.until(lambda: calls)
    rig.settle()
    assert back.calls == calls


@between_ranks
def test_a_destroyed_vc_closes_at_the_peer_and_keeps_no_descriptor(rig):
    caller = rig.end()
    alone = descriptors()
    listener = rig.end()
    before = descriptors()
    there, back = rig.connect(caller, listener)
    there.end.transport.vc_destroy(there.vc)
    rig.until(lambda: "closed" in back.calls)
    assert there.calls == ["opened"]
    if rig.on_fabric:  # a provider keeps its own connection for as long as both endpoints are open
        listener.stop()
        rig.until(lambda: len(descriptors()) <= len(alone), patient=True)
    else:
        assert len(descriptors()) <= len(before)


@between_ranks
def test_ends_that_have_parted_can_connect_again(rig):
    ends = rig.two_ends()
    for _ in range(3):
        there, back = rig.connect(*ends)
        assert_works(rig, there, back)
        there.end.transport.vc_terminate(there.vc)
        rig.until(lambda links=(there, back): all("closed" in link.calls for link in links))
        for end in ends:
            end.links.clear()


@everywhere
def test_finalize_gives_back_every_descriptor(rig):
    assert_works(rig, *rig.pair())
    if rig.name != "self":
        rig.end().call(rig.ends[0])
        rig.ends[0].poll()  # leaves a handshake half done
    for end in rig.ends:
        end.stop()
    assert len(descriptors()) <= len(rig.descriptors_before)


@everywhere
def test_no_link_is_called_after_finalize(rig):
    there, _ = rig.pair()
    there.end.transport.vc_terminate(there.vc)
    there.end.stop()
    there.end.ring_alarms()
    assert there.calls == ["opened"]


@everywhere
def test_a_transport_starts_again_after_a_checkpoint(rig):
    ends = rig.two_ends()
    for _ in range(3):
        there, back = rig.connect(*ends)
        assert_works(rig, there, back)
        there.end.transport.vc_terminate(there.vc)
        rig.until(lambda links=(there, back): all("closed" in link.calls for link in links))
        for end in rig.ends:
            end.stop(checkpoint=True)
        for end in rig.ends:
            end.start(restart=True)
