"""A rank's business card: its wire version, its initial credit, and a card for each transport."""

from collections.abc import Mapping
from typing import Any

import msgpack

from aiompi.core.credits import LARGEST_WINDOW
from aiompi.errors import MPIError
from aiompi.transports.table import WIRE_VERSION, Card, Transport

LONGEST_CARD = 64 << 10
MALFORMED = (ValueError, TypeError, LookupError, OverflowError, msgpack.UnpackException)


def write_card(window: int, transports: Mapping[str, Transport]) -> bytes:
    """The card of a rank that has these transports."""
    cards = {name: each.get_business_card() for name, each in transports.items()}
    packed: bytes = msgpack.packb([WIRE_VERSION, window, cards])
    return packed


def malformed(rank: int, why: object) -> MPIError:
    """The error for a card that can't be used."""
    return MPIError(f"the business card of rank {rank} is malformed: {why}")


def read_card(rank: int, card: bytes) -> tuple[int, dict[str, Card]]:
    """The credit and the transports' cards. Raises `MPIError` if the card can't be used."""
    if len(card) > LONGEST_CARD:
        raise malformed(rank, f"it is longer than {LONGEST_CARD} bytes")
    try:
        fields: Any = msgpack.unpackb(card)
    except MALFORMED as error:
        raise malformed(rank, repr(error)) from None
    match fields:
        case [int(version), *_] if version != WIRE_VERSION:
            raise MPIError(
                f"rank {rank} speaks wire version {version} and this rank {WIRE_VERSION}; "
                "run the same aiompi everywhere"
            )
        case [int(), int(window), dict(cards)] if 0 <= window <= LARGEST_WINDOW:
            if all(type(name) is str and type(each) is dict for name, each in cards.items()):
                return window, cards
    raise malformed(rank, "its fields are not those of a card")
