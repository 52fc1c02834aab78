"""The traffic counters behind `aiompi.stats`."""

KINDS = ("p2p", "coll", "rma")
NAMES = (
    "sends",
    "bytes",
    "headers",
    "data_buffers",
    "single_copy_sends",
    "single_copy_bytes",
    "header_retries",
    "buffer_retries",
    "receives",
    "received_bytes",
)


class Counters:
    """The counts for one kind of traffic on one transport; -1 where it can't have one."""

    def __init__(self, copies_directly: bool) -> None:
        self.sends = self.bytes = self.headers = self.data_buffers = 0
        self.single_copy_sends = self.single_copy_bytes = 0 if copies_directly else -1
        self.header_retries = self.buffer_retries = 0
        self.receives = self.received_bytes = 0
        self.at_reset: dict[str, int] = {}
        """A reset only moves the origin, so that a job's totals stay whole."""


def new_counters(copies_directly: bool) -> list[Counters]:
    """A transport's counters, in the order of `KINDS`."""
    return [Counters(copies_directly) for _ in KINDS]


def flatten(by_transport: dict[str, list[Counters]], since_reset: bool = True) -> dict[str, int]:
    """Every count, under the key ``<transport>.<kind>.<counter>``."""
    return {
        f"{transport}.{kind}.{name}": getattr(counters, name)
        - (counters.at_reset.get(name, 0) if since_reset else 0)
        for transport, kinds in by_transport.items()
        for kind, counters in zip(KINDS, kinds, strict=True)
        for name in NAMES
    }


def reset_counters(by_transport: dict[str, list[Counters]]) -> None:
    """Have `flatten` count from now."""
    for kinds in by_transport.values():
        for counters in kinds:
            counters.at_reset = {name: max(0, getattr(counters, name)) for name in NAMES}
