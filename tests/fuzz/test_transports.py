"""What a transport is told about rails and transfers ends at most the vc with that peer."""

import pytest

from aiompi.core.business_card import MALFORMED
from aiompi.leaf.memory import Span
from aiompi.transports import rails, selection
from aiompi.transports.ofi.oob import OobMessage
from aiompi.transports.ofi.operations import CONTROL_LAYOUT

from ..transports.fabrics import FABRICS
from ..transports.rig import Rig, frame
from .fuzzing import covers, fuzz, number, reshaped

THREE_CARDS = {"interface": ("lo",)}


@pytest.fixture
def rig(name):
    """It counts no descriptors: an endpoint that closes during a transfer keeps its own."""
    yield (rig := Rig(name))
    for end in rig.running():
        end.stop()


def small(draw):
    return draw.choice([draw.randrange(4), draw.randrange(4) << 16 | 1, number(draw)])


@pytest.mark.parametrize("name", FABRICS[:1])
@pytest.mark.parametrize("settings", [{}, THREE_CARDS], ids=["one card", "three cards"])
def test_forged_messages_of_libfabric_end_at_most_their_vc(rig, settings):
    def forge(link, draw):
        for _ in range(3):
            fields = [draw.randrange(8), *(small(draw) for _ in range(4))]
            if draw.random() < 0.5:
                link.vc.oob_link.send(*fields[:4])
            else:
                control = CONTROL_LAYOUT.pack(*(each % (1 << 64) for each in fields))
                link.end.transport.send_control(link.vc, control[: draw.choice([40] * 9 + [8])])

    def check(draw):
        there, back = rig.connect(*ends)
        offer = ends[1].transport.offer_copy(back.vc, Span(bytes(300_000)))
        forge(there, draw)
        # The answer to a ping, and a frame, come after all that was forged on either way.
        pongs = []
        there.vc.progress_check.on_pong = lambda *_: pongs.append(1) or True
        there.vc.oob_link.send(OobMessage.PING)
        there.send(frame(1, 8))
        rig.until(lambda: (back.frames and pongs and not back.vc.broken) or "closed" in back.calls)
        offer.release()
        for link in there, back:
            link.end.transport.vc_destroy(link.vc)
            link.end.links.clear()
        return "malformed" in getattr(back, "reason", "")

    ends = rig.two_ends(**settings)
    assert covers(fuzz(40, check), False, True)


@pytest.mark.parametrize("name", ["tcp-striped"])
def test_a_stripe_that_is_only_announced_ends_its_vc_and_delivers_nothing(rig):
    def check(draw):
        there, back = rig.connect(*ends)
        there.send(frame(1, 300_000))
        rail, nbytes = small(draw) % (1 << 29), draw.choice([0, number(draw) % (1 << 20)])
        ends[0].transport.announce_stripe(there.vc, Span(frame(2, 100_000)[0]), rail, nbytes)
        for each in there.vc.stripes.outgoing:
            each.close()
        rig.until(lambda: "closed" in back.calls and "closed" in there.calls)
        assert (back.frames, back.partial) == ([frame(1, 300_000)], b"")
        for end in ends:
            end.links.clear()
        return back.reason.split()[0]

    ends = rig.two_ends()
    assert covers(fuzz(20, check), "it", "its", "a")


@pytest.mark.parametrize("name", ["tcp-striped", *FABRICS[:1]])
def test_the_rails_of_a_card_are_paired_or_refused(rig):
    """Nothing is dialled."""
    ours, theirs = rig.two_ends(**THREE_CARDS)
    name, contact = ours.transport.name, type(ours.card["rails"][0][-1])

    def is_accepted(card):
        try:
            return selection.choose_transport({name: ours.transport}, {name: card}, True)
        except MALFORMED:
            return False

    def check(draw):
        card = theirs.card | {"rails": reshaped(draw, theirs.card["rails"])}
        if not is_accepted(card):
            return "refused"
        nics = rails.read_nics(ours.card["rails"], contact)
        others = [rails.Nic(*entry[:-1]) for entry in card["rails"]]
        paired = [rails.Rail(nics[here], others[there]) for here, there in rails.pair(nics, others)]
        assert not paired or 0 < rails.next_stripe(paired, 1 << 24)[1] <= rails.LONGEST_STRIPE
        return "paired"

    assert covers(fuzz(500, check), "paired", "refused")
