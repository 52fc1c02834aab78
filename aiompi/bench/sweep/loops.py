"""Writes the timed loop of each public call, from the call's name and signature.

`RECIPES` maps patterns of names to the functions that write their loops. Such a function asks its
`Loop` which variations apply (`Loop.varies`), so running it once also lists the variations that the
call can take. The names that a loop can use are described in `aiompi.bench.workloads.generated`.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from textwrap import indent
from typing import Any

import aiompi as MPI
from aiompi.bench.workloads.generated import OBJECTS, REDUCTIONS, Layout

SET_NAMES = (
    "s",
    "r",
    "ns",
    "nr",
    "cs",
    "cr",
    "ds",
    "dr",
    "t",
    "ts",
    "root",
    "at",
    "c",
    "k",
    "parts",
)
LARGE_OBJECTS = ("1000 records", "100000 floats", "dict of arrays", "1 MiB of bytes")
TYPED, COUNTED = "[buf, type]", "[buf, count, type]"

SOURCE = """\
import aiompi as MPI

async def setup():
{setup}

async def run(rounds):
{run}

async def outcome():
{outcome}

async def teardown():
{teardown}
"""


def block(head: str, *body: str) -> str:
    return f"{head}:\n" + indent("\n".join(filter(None, body)), "    ")


def each(*body: str) -> str:
    """Run `body` with each argument set."""
    return block("for NAMES in sets", *body)


def until(condition: str) -> str:
    return block(f"while not {condition}", "pass")


@cache
def parameters(call: str) -> list[str]:
    owner, name = call.split(".")
    found = inspect.signature(getattr(getattr(MPI, owner), name)).parameters
    return [each for each in found if each != "self"]


@dataclass
class Loop:
    """The source and the data layout of one call, such as ``Comm.Gatherv``, in one variation."""

    call: str
    size: int = 8
    variation: str = ""
    family: str = ""
    sized: bool = True
    """False if the call has no size to vary."""
    offered: list[str] = field(default_factory=list)
    """The variations that the recipe asked about."""
    layout: Layout = field(default_factory=Layout)
    setup: list[str] = field(default_factory=list)
    before: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    outcome: list[str] = field(default_factory=lambda: ["return None, None"])
    """Untimed lines that return a result and what it should be."""
    teardown: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.call.partition(".")[2]

    @property
    def objects(self) -> bool:
        return self.name[0].islower()

    def varies(self, *variations: str) -> str:
        """The cell's variation if it is one of these, or else an empty string."""
        self.offered += [each for each in variations if each not in self.offered]
        return self.variation if self.variation in variations else ""

    def cased(self, name: str) -> str:
        """`name`, or its object form if this call is an object form."""
        return name.lower() if self.objects else name

    def spell(self, receiver: str, call: str, **values: str) -> str:
        """A call with those of `values` that it has parameters for, by position where possible."""
        positional, arguments = True, []
        for name in parameters(call):
            if values.get(name):
                positional = positional and not self.varies("keywords")
                arguments.append(values[name] if positional else f"{name}={values[name]}")
            else:
                positional = False
        return f"{receiver}.{call.partition('.')[2]}({', '.join(arguments)})"

    def carries(self, pattern: str, *, large_objects: bool = True) -> None:
        """Choose the data that the call moves in `pattern`."""
        layout = self.layout
        layout.pattern = pattern
        layout.where = self.varies("split") or "world"
        layout.sets = next(n for most, n in SETS if self.size <= most)
        reduces = pattern in REDUCTIONS or "accumulate" in pattern
        if reduces:
            layout.op = self.varies("MAX") or "SUM"
        if pattern in REDUCTIONS:
            layout.op = self.varies("MINLOC") or layout.op
        if self.objects:
            self.sized = False
            if reduces:
                layout.data = "number"
            else:
                kinds = [each for each in OBJECTS if large_objects or each not in LARGE_OBJECTS]
                layout.data = self.varies(*(each for each in kinds if each != "tuple")) or "tuple"
            layout.sets = 2 if layout.data in LARGE_OBJECTS else layout.sets
            return
        layout.data = self.varies("int32", "complex") or "float64"
        if not reduces:
            layout.data = self.varies("derived type") or layout.data
        if not reduces and pattern not in ("put", "get"):
            layout.data = self.varies("records") or layout.data
        if pattern in REDUCTIONS and self.varies("user op"):
            layout.op = "user"
        if layout.op == "MINLOC":
            layout.data = "pairs"

    def buffer(self, name: str, *, counts: bool = False, counted: bool = True) -> str:
        """How the buffer `name` is spelled. With `counts`, it has a count for each block."""
        if self.objects:
            return name if name == "s" else ""
        array = f"{name}[0:]" if self.varies("fresh slice") else name
        if counts and self.layout.vector == "w":
            return f"[{array}, c{name}, d{name}, ts]"
        special = self.layout.data in ("records", "derived type", "pairs")
        datatype = "t" if special else "MPI.DOUBLE"
        spelling = self.varies(TYPED, COUNTED) if counted else self.varies(TYPED)
        # Alone, a tuple of two counts would be read as a count and a displacement.
        needs_count = self.variation == "derived type" or (counts and "tuple" in self.variation)
        if spelling == COUNTED or needs_count:
            count = f"c{name}, d{name}" if counts else f"n{name}"
            return f"[{array}, {count}, {datatype}]"
        items = [array, *[f"c{name}"] * counts]
        if spelling or special or self.variation == "IN_PLACE":
            items.append(datatype)
        return f"[{', '.join(items)}]" if len(items) > 1 else array

    @property
    def op(self) -> str:
        return "add" if self.layout.op == "user" else f"MPI.{self.layout.op}"

    def arguments(self) -> dict[str, Any]:
        """What `Generated` takes."""
        rounds = block("for _ in range(rounds)", *self.body)
        parts = {
            "setup": self.setup,
            "run": ["got = None", *self.before, rounds, *self.after, "return got"],
            "outcome": self.outcome,
            "teardown": self.teardown,
        }
        text = {name: "\n".join(lines) or "pass" for name, lines in parts.items()}
        source = SOURCE.format_map({name: indent(each, "    ") for name, each in text.items()})
        used = set(re.findall(r"(?<![.\w])\w+\b(?!=)", source))
        names = [name for name in SET_NAMES if name in used]
        source = source.replace("NAMES", ", ".join(names) or "_")
        return {"source": source, "names": names, "layout": vars(self.layout)}


SETS = [(1 << 10, 16), (32 << 10, 8), (1 << 20, 2), (1 << 30, 1)]
"""How many argument sets a loop passes over, up to each size."""


# Point-to-point calls. Each even rank talks to the next rank.


def pair(loop: Loop, family: str, *, large_objects: bool = True) -> None:
    loop.family = "objects" if loop.objects else family
    loop.carries("pair", large_objects=large_objects)
    loop.layout.where = loop.varies("intercomm") or loop.layout.where


def send(loop: Loop, name: str) -> str:
    data = loop.buffer("s")
    return loop.spell("comm", f"Comm.{name}", buf=data, obj=data, dest="peer", tag="7")


def matching(loop: Loop, name: str) -> dict[str, str]:
    """The arguments with which the call `name` chooses a message."""
    source, tag = ("MPI.ANY_SOURCE", "MPI.ANY_TAG") if loop.varies("wildcards") else ("peer", "7")
    asks = "status" in parameters(name) and (loop.varies("status") or loop.varies("wildcards"))
    return {"source": source, "tag": tag, "recvtag": tag, "status": "status" if asks else ""}


def receive(loop: Loop, name: str) -> str:
    call = f"Comm.{name}"
    return loop.spell("comm", call, buf=loop.buffer("r"), **matching(loop, call))


def keep(loop: Loop, call: str) -> str:
    """Await `call`, and keep its result if that is an object."""
    return f"got = await {call}" if loop.objects else f"await {call}"


def ping_pong(loop: Loop, sending: list[str], receiving: list[str]) -> None:
    if loop.varies("stream"):  # All the sets one way, and then all the other way.
        first, second = [each(*sending), each(*receiving)], [each(*receiving), each(*sending)]
    else:
        first, second = [each(*sending, *receiving)], [each(*receiving, *sending)]
    loop.body = [block("if rank % 2 == 0", *first), block("else", *second)]


def attach_buffer(loop: Loop, owner: str = "MPI") -> None:
    room = 4 << 20 if loop.objects else 4 * loop.layout.sets * (loop.size + 1024)
    loop.setup.append(f"{owner}.Attach_buffer(np.empty({room}, 'B'))")
    loop.teardown.append(f"await {owner}.Detach_buffer()")


def sends(loop: Loop) -> None:
    """``Send`` in every mode, blocking or not."""
    name = loop.name.lower()
    immediate = name.startswith("i")
    pair(loop, "requests" if immediate else "sends")
    sending = [f"await {send(loop, loop.name)}"]
    if immediate:
        sending = [f"request = {sending[0]}", f"await request.{loop.cased('Wait')}()"]
    if name.endswith("bsend"):
        attach_buffer(loop)
    if name.endswith("rsend"):  # The receives must have been posted.
        loop.body = [
            f"requests = [await {receive(loop, 'Irecv')} for NAMES in sets]",
            "await comm.Barrier()",
            each(*sending),
            "await MPI.Request.Waitall(requests)",
        ]
    else:
        ping_pong(loop, sending, [keep(loop, receive(loop, loop.cased("Recv")))])


def receives(loop: Loop) -> None:
    """``Recv`` and ``Irecv``, as halves of an exchange. `sends` has ``Recv`` in a ping-pong."""
    immediate = loop.name.lower() == "irecv"
    pair(loop, "requests" if immediate else "sends", large_objects=not immediate)
    wait = f"request.{loop.cased('Wait')}()"
    if immediate:
        first, second = receive(loop, loop.name), send(loop, loop.cased("Send"))
        loop.body = [each(f"request = await {first}", f"await {second}", keep(loop, wait))]
    else:
        first, second = send(loop, loop.cased("Isend")), receive(loop, loop.name)
        loop.body = [each(f"request = await {first}", keep(loop, second), f"await {wait}")]


def sendrecv(loop: Loop) -> None:
    immediate = loop.name.startswith("I")
    pair(loop, "requests" if immediate else "sends")
    loop.layout.in_place = loop.name.endswith("replace")
    out, into = loop.buffer("s"), loop.buffer("r")
    call = loop.spell(
        "comm",
        loop.call,
        sendbuf=out,
        sendobj=out,
        recvbuf=into,
        buf=into,
        **{"dest": "peer", "sendtag": "7", **matching(loop, loop.call)},
    )
    lines = [f"request = await {call}", "await request.Wait()"] if immediate else [keep(loop, call)]
    loop.body = [each(*lines)]


def buffer_calls(loop: Loop) -> None:
    """The calls that wait for buffered sends."""
    pair(loop, "sends")
    attach_buffer(loop, "comm")
    waiting = {
        "Flush_buffer": ["await comm.Flush_buffer()"],
        "Iflush_buffer": ["request = await comm.Iflush_buffer()", "await request.Wait()"],
        "Detach_buffer": ["comm.Attach_buffer(await comm.Detach_buffer())"],
    }
    sending = [f"await {send(loop, 'Bsend')}", *waiting[loop.name]]
    ping_pong(loop, sending, [f"await {receive(loop, 'Recv')}"])


def probes(loop: Loop) -> None:
    """A probe and then a receive: of the communicator, or of the message that was matched."""
    pair(loop, "probes")
    loop.family = "probes"
    on_message, name = loop.call.startswith("Message"), loop.name.lower()
    probe = f"Comm.{loop.cased('Mprobe')}" if name.endswith("recv") else loop.call
    receiver = "MPI.Message" if probe.startswith("Message") else "comm"
    call = loop.spell(receiver, probe, comm="comm", **matching(loop, probe))
    polls = name in ("iprobe", "improbe")
    if on_message or "mprobe" in name:
        lines = [until(f"(message := {call})") if polls else f"message = await {call}"]
        if name == "irecv":
            call = loop.spell("message", loop.call, buf=loop.buffer("r"))
            lines += [f"request = await {call}", keep(loop, f"request.{loop.cased('Wait')}()")]
        else:
            call = loop.spell("message", f"Message.{loop.cased('Recv')}", buf=loop.buffer("r"))
            lines.append(keep(loop, call))
    else:
        lines = [until(call) if polls else f"await {call}"]
        lines.append(keep(loop, receive(loop, loop.cased("Recv"))))
    ping_pong(loop, [f"await {send(loop, loop.cased('Send'))}"], lines)


def completion(loop: Loop) -> None:
    """The ``Wait``, ``Test`` and ``Get_status`` families, on a receive and a send."""
    pair(loop, "requests", large_objects=False)
    loop.family = "requests"
    ((verb, scope),) = re.findall("(wait|test|get_status)_?(.*)", loop.name.lower())
    status = {"status": "status", "statuses": "statuses"} if loop.varies("status") else {}
    call = loop.spell(
        "MPI.Request" if scope else "request", loop.call, requests="requests", **status
    )
    call = f"await {call}" if verb == "wait" else call
    if verb == "get_status":
        done = {"any": f"{call}[1]"}.get(scope, call)
        lines = ["request = requests[0]"] * (not scope) + [until(done)]
        waited = f"await MPI.Request.{loop.cased('Waitall')}(requests)"
        lines.append(f"got, _ = {waited}" if loop.objects else waited)
    elif loop.objects:
        lines = [OBJECT_COMPLETIONS[verb + scope].format(call=call)]
    else:
        lines = [COMPLETIONS[verb + scope].format(call=call)]
    posted = [
        f"await {receive(loop, loop.cased('Irecv'))}",
        f"await {send(loop, loop.cased('Isend'))}",
    ]
    if not loop.objects and loop.varies("256 requests"):
        loop.layout.sets = 128
        lists = " + ".join(f"[{each} for NAMES in sets]" for each in posted)
        loop.body = [f"requests = {lists}", *lines]
    else:
        loop.body = [each(f"requests = [{', '.join(posted)}]", *lines)]


COMPLETIONS = {
    "wait": block("for request in requests", "{call}"),
    "test": block("for request in requests", until("{call}")),
    "waitall": "{call}",
    "testall": until("{call}"),
    "waitany": block("for _ in requests", "{call}"),
    "testany": block("for _ in requests", until("{call}[1]")),
    "waitsome": block("while {call} is not None", "pass"),
    "testsome": block("while {call} is not None", "pass"),
}
SOME = block(
    "while (done := {call})[0] is not None",
    block("if 0 in done[0]", "got = done[1][done[0].index(0)]"),
)
OBJECT_COMPLETIONS = {
    "wait": block("for request in reversed(requests)", "got = {call}"),
    "test": block(
        "for request in reversed(requests)", until("(done := {call})[0]"), "got = done[1]"
    ),
    "waitall": "got, _ = {call}",
    "testall": until("(done := {call})[0]") + "\ngot = done[1][0]",
    "waitany": block(
        "for _ in requests", "done = {call}", block("if done[0] == 0", "got = done[1]")
    ),
    "testany": block(
        "for _ in requests", until("(done := {call})[1]"), block("if done[0] == 0", "got = done[2]")
    ),
    "waitsome": SOME,
    "testsome": SOME,
}


def make_requests(loop: Loop, *calls: str) -> None:
    """Make ``made``: for each argument set, a list of the persistent requests of `calls`."""
    made = ", ".join(f"await created({call})" for call in calls)
    loop.setup += ["global made", f"made = [[{made}] for NAMES in sets]"]
    loop.teardown.insert(0, "[request.Free() for requests in made for request in requests]")


def persistent(loop: Loop) -> None:
    """A persistent receive and send, started one by one or together."""
    pair(loop, "persistent")
    name = loop.name if loop.name.lower().endswith("send_init") else "Send_init"
    make_requests(loop, receive(loop, "Recv_init"), send(loop, name))
    if name == "Bsend_init":
        attach_buffer(loop)
    start, wait = "await MPI.Prequest.Startall(requests)", "await MPI.Request.Waitall(requests)"
    if name == "Rsend_init":
        loop.body = [
            block("for incoming, _ in made", "await incoming.Start()"),
            "await comm.Barrier()",
            block("for requests in made", "await requests[1].Start()", wait),
        ]
    elif loop.name == "Start":
        steps = ["incoming.Start", "outgoing.Start", "outgoing.Wait", "incoming.Wait"]
        loop.body = [block("for incoming, outgoing in made", *(f"await {s}()" for s in steps))]
    elif loop.name == "Startall":
        loop.before = ["requests = [both[side] for side in (0, 1) for both in made]"]
        loop.body = [start, wait]
    else:
        loop.body = [block("for requests in made", start, wait)]
    # Only the setup spells the buffers and the arguments.
    loop.offered = [each for each in loop.offered if each not in SPELLINGS]


SPELLINGS = (TYPED, COUNTED, "keywords", "fresh slice", "counts as tuple", "counts as array")


def partitioned(loop: Loop) -> None:
    loop.family = "persistent"
    loop.carries("pair")
    loop.offered = ["split", "int32"]
    make_requests(loop, "comm.Precv_init(r, parts, peer, 7)", "comm.Psend_init(s, parts, peer, 7)")
    name = loop.name if loop.name.startswith("Pready") else "Pready"
    prefix = "await " if is_awaited(getattr(MPI.Prequest, name)) else ""
    ready = {
        "Pready": block("for part in range(parts)", f"{prefix}requests[1].Pready(part)"),
        "Pready_range": f"{prefix}requests[1].Pready_range(0, parts - 1)",
        "Pready_list": f"{prefix}requests[1].Pready_list(list(range(parts)))",
    }
    arrived = block("for part in range(parts)", until("requests[0].Parrived(part)"))
    loop.body = [
        block(
            "for requests, (NAMES) in zip(made, sets)",
            "await MPI.Prequest.Startall(requests)",
            ready[name],
            arrived if loop.name == "Parrived" else "",
            "await MPI.Request.Waitall(requests)",
        )
    ]


# Collectives.

COLLECTIVE = (
    r"(?i:(i?)(barrier|bcast|gather|scatter|(?:neighbor_)?all(?:gather|toall)"
    rf"|{'|'.join(REDUCTIONS)})([vw]?)(_init)?)"
)


def collective(loop: Loop) -> None:
    found = re.fullmatch(COLLECTIVE, loop.name.lower())
    assert found
    immediate, pattern, vector, init = found.groups()
    layout, names = loop.layout, parameters(loop.call)
    layout.vector = "v" if "recvcounts" in names else vector
    neighbours, rooted = pattern.startswith("neighbor"), "root" in names
    families = {
        "persistent": init,
        "object collectives": loop.objects,
        "neighbour": neighbours,
        "v and w": layout.vector,
        "rooted": rooted,
        "all-to-all": True,
    }
    loop.family = next(family for family, applies in families.items() if applies)
    if pattern == "barrier":
        loop.sized, layout.sets, layout.where = False, 16, loop.varies("split") or "world"
        loop.outcome = [  # No rank may leave before the last, which is late, has entered.
            "time.sleep(0.001 * (rank == size - 1))",
            "entered = time.monotonic()",
            "await run(1)",
            "return time.monotonic() >= await world.allreduce(entered, MPI.MAX), True",
        ]
        call = f"comm.{loop.name}()"
    else:
        loop.carries(pattern)
        call = loop.spell("comm", loop.call, **collective_arguments(loop))
    if neighbours:
        layout.where = loop.varies("cart", "graph") or layout.where
    elif pattern not in ("scan", "exscan", "reduce_scatter"):
        layout.where = loop.varies("intercomm") or layout.where

    if init:
        make_requests(loop, call)
        loop.body = [
            block("for (request,) in made", "await request.Start()", "await request.Wait()")
        ]
        loop.offered = [each for each in loop.offered if each not in SPELLINGS]
    elif immediate:
        loop.body = [each(f"request = await {call}", "await request.Wait()")]
    else:
        loop.body = [each(keep(loop, call))]
    layout.changing_root = rooted and bool(loop.varies("changing root"))
    if rooted or pattern.endswith("scan"):
        loop.body.append("await comm.Barrier()")  # It bounds how far a sender can run ahead.


def collective_arguments(loop: Loop) -> dict[str, str]:
    layout, pattern = loop.layout, loop.layout.pattern
    blocks = bool(layout.vector) and pattern != "reduce_scatter"
    out = loop.buffer(
        "s", counts=blocks and "gather" not in pattern, counted=pattern != "reduce_scatter"
    )
    into = loop.buffer(
        "r", counts=blocks and pattern != "scatter", counted="reduce_s" not in pattern
    )
    if layout.vector:
        layout.counts = (loop.varies("counts as tuple", "counts as array") or "list").split()[-1]
    if not (loop.objects or pattern == "bcast" or "neighbor" in pattern) and loop.varies(
        "IN_PLACE"
    ):
        layout.in_place = True
        out, into = (out, "r") if pattern == "scatter" else ("s", into)
    return {
        "sendbuf": out,
        "sendobj": out,
        "obj": out,
        "recvbuf": into,
        "buf": into,
        "recvcounts": "cs",
        "op": loop.op,
        "root": "root",
    }


# One-sided calls. Each rank accesses the next one.

EPOCHS = {
    # The lines before all the rounds, before and after each access, and after all the rounds.
    "Flush": ("Lock_all()", "", "Flush(peer)", "Unlock_all()"),
    "Flush_all": ("Lock_all()", "", "Flush_all()", "Unlock_all()"),
    "Flush_local": ("Lock_all()", "", "Flush_local(peer)", "Unlock_all()"),
    "Flush_local_all": ("Lock_all()", "", "Flush_local_all()", "Unlock_all()"),
    "Sync": ("Lock_all()", "", "Flush(peer); Sync()", "Unlock_all()"),
    "Fence": ("Fence()", "", "Fence()", "Fence(MPI.MODE_NOSUCCEED)"),
    "Lock": ("", "Lock(peer)", "Unlock(peer)", ""),
    "Unlock": ("", "Lock(peer, MPI.LOCK_SHARED)", "Unlock(peer)", ""),
    "Lock_all": ("", "Lock_all()", "Unlock_all()", ""),
    "Post": ("", "Post(origins); Start(targets)", "Complete(); Wait()", ""),
    "Test": ("", "Post(origins); Start(targets)", "Complete()", ""),
}


def one_sided(loop: Loop) -> None:
    """An access under ``Flush`` or another epoch, or a call of an epoch around a ``Put``."""
    loop.family = "one-sided"
    layout = loop.layout
    name = "Put" if loop.name in EPOCHS else loop.name
    with_request = name.startswith("R")
    pattern = name.removeprefix("R").lower().replace("fetch_and_op", "get_accumulate")
    loop.carries(pattern)
    if "target_disp" in parameters(f"Win.{name}"):  # One integer.
        loop.sized, layout.data, loop.offered = False, "int64", ["split"]
        out, into = "s", "r"
    else:
        out, into = loop.buffer("s"), loop.buffer("r")
    layout.window = loop.varies("Create", "Allocate_shared", "Create_dynamic") or "Allocate"
    epoch = loop.name if loop.name in EPOCHS else "Flush"
    if loop.name not in EPOCHS and not with_request:
        epoch = (loop.varies("under Fence", "under Lock", "under Post") or epoch).split()[-1]
    explicit = loop.variation in (COUNTED, "derived type")
    call = loop.spell(
        "win",
        f"Win.{name}",
        origin=into if pattern == "get" else out,
        result=into,
        compare="c",
        target_rank="peer",
        target_disp="at",
        op=loop.op,
        target="(at, cs, MPI.DOUBLE)" if explicit else "at",
    )
    loop.before, opening, closing, loop.after = (
        [f"await win.{call}" for call in calls.split("; ") if call] for calls in EPOCHS[epoch]
    )
    access = [f"await {call}"]
    if with_request:
        access, closing = [f"request = await {call}", "await request.Wait()"], []
    loop.body = [each(*opening, *access, *closing, until("win.Test()") * (epoch == "Test"))]
    if with_request or "local" in epoch:
        loop.body.append("await win.Flush(peer)")  # It bounds how far an origin can run ahead.


# Files. Each rank reads or writes its own blocks of one file.

FILE_SETTINGS = {
    "Sync": {},
    "Set_view": {"disp": "0"},
    "Set_size": {"size": "length"},
    "Preallocate": {"size": "length"},
    "Set_atomicity": {"flag": "k % 2 == 0"},
    "Get_size": {},
    "Get_position_shared": {},
}


def file_access(loop: Loop) -> None:
    """A read or a write, or another call that follows a ``Write_at``."""
    loop.family = "files"
    opening = "file = await MPI.File.Open(comm, path, MPI.MODE_RDWR)"
    loop.setup, loop.teardown = ["global file, start", opening], ["await file.Close()"]

    def spell(name: str, **values: str) -> str:
        return "await " + loop.spell("file", f"File.{name}", **values)

    name = loop.name.replace("_end", "_begin")
    if name in FILE_SETTINGS or name == "Open":
        name = "Write_at"
    loop.carries(f"file {name.lower()}")
    data = loop.buffer("s" if "write" in name.lower() else "r")
    status = "status" if "I" not in name and loop.varies("status") else ""
    lines = [spell(name, offset="at", buf=data, status=status)]
    if name.startswith("I"):
        lines = [f"request = {lines[0]}", "await request.Wait()"]
    elif name.endswith("begin"):
        lines.append(spell(name.replace("_begin", "_end"), buf=data, status=status))
    elif loop.name in FILE_SETTINGS:
        lines.append(spell(loop.name, **FILE_SETTINGS[loop.name]))
    elif loop.name == "Open":
        loop.before = ["global file"]
        lines += [spell("Close"), opening]
    if name == "Write_at" != loop.name:
        loop.sized, loop.layout.sets, loop.offered = False, 2, ["split"]
    loop.body = [each(*lines)]
    if "shared" in name or "ordered" in name:
        loop.body = [spell("Seek_shared", offset="0"), *loop.body, "await comm.Barrier()"]
    elif "_at" not in name:
        loop.setup.append("start = [at for NAMES in sets][0]")
        loop.body.insert(0, spell("Seek", offset="start"))


# Constructors. A round frees the last object and makes the next.

CONSTRUCTOR_ARGUMENTS = {
    "color": "k",
    "key": "rank",
    "group": "group",
    "split_type": "MPI.COMM_TYPE_SHARED",
    "dims": "[size]",
    "periods": "[True]",
    "remain_dims": "[True]",
    "index": "list(range(1, size + 1))",
    "edges": "[each ^ 1 for each in range(size)]",
    "sources": "[peer]",
    "degrees": "[1]",
    "destinations": "[peer]",
    "local_group": "half_group",
    "remote_group": "other_group",
    "local_leader": "0",
    "peer_comm": "comm",
    "remote_leader": "1 - rank % 2",
    "high": "rank % 2 == 1",
    "size": "1024 + 8 * k",
    "memory": "memory",
    "disp_unit": "8",
    "comm": "comm",
}
HALVES = [
    "half = await comm.Split(rank % 2, rank)",
    "half_group = half.Get_group()",
    "other_group = group.Difference(group, half_group)",
]


def constructor(loop: Loop) -> None:
    loop.family, loop.sized = "constructors", False
    loop.layout.sets, loop.layout.where = 2, loop.varies("split") or "world"
    owner, name = loop.call.split(".")
    values = dict(CONSTRUCTOR_ARGUMENTS)
    values["info"] = "MPI.INFO_NULL" if name.endswith("with_info") else ""
    receiver, members = "comm", "list(range(size))"
    shared = "new, group, half, half_group, other_group, parent, memory"
    loop.setup = [f"global {shared}", "group = comm.Get_group()", "k = 0"]
    loop.teardown = ["group.Free()"]
    if name == "Create_dist_graph":
        values["sources"] = "[rank]"
    if name in ("Create_intercomm", "Create_from_groups", "Merge"):
        loop.setup += HALVES
        loop.teardown += ["half.Free()", "half_group.Free()", "other_group.Free()"]
        receiver, members = "half", "list(range(1 - rank % 2, size, 2))"
    if name in ("Merge", "Sub"):
        parents = {
            "Merge": "half.Create_intercomm(0, comm, 1 - rank % 2)",
            "Sub": "comm.Create_cart([size], [True])",
        }
        loop.setup.append(f"parent = await {parents[name]}")
        loop.teardown.append("parent.Free()")
        receiver = "parent"
    if name == "Merge":
        members = "[*range(0, size, 2), *range(1, size, 2)]"
    if name == "Create_from_groups":
        values["remote_leader"] = "0"
    if owner == "Win" or name.startswith("Create_from_group"):
        receiver = f"MPI.{owner}"
    call = f"await {loop.spell(receiver, loop.call, **values)}"
    make = [f"new = {call}"]
    if name.startswith("Idup"):
        make = [f"new, request = {call}", "await request.Wait()"]
    free = "await new.Free()" if owner == "Win" else "new.Free()"
    loop.outcome = [f"return await new.allgather(rank), {members}"]
    if name == "Create_dynamic":
        loop.outcome = ["return new.Get_group().Compare(group), MPI.IDENT"]
    elif owner == "Win":
        loop.setup.append("memory = np.zeros(128)")
        loop.outcome = [
            "await new.Fence()",
            "await new.Put(sent := np.array([rank + 1.0]), peer)",
            "await new.Fence()",
            "return np.frombuffer(new.tomemory())[:1], sent - rank + peer",
        ]
    loop.setup += make
    loop.before, loop.body = ["global new"], [each(free, *make)]
    loop.teardown.insert(0, free)


RECIPES: dict[str, Callable[[Loop], None]] = {
    r"Comm\.(?i:i?[bsr]?send)": sends,
    r"Comm\.(?i:i?recv)": receives,
    r"Comm\.(?i:i?sendrecv(_replace)?)": sendrecv,
    r"Comm\.(Flush|Iflush|Detach)_buffer": buffer_calls,
    r"Comm\.(?i:i?m?probe)|Message\.(?i:i?(probe|recv))": probes,
    r"Request\.(?i:(wait|test|get_status)_?(all|any|some)?)": completion,
    r"Comm\.(?i:([bsr]?send|recv)_init)|Prequest\.Start(all)?": persistent,
    r"Comm\.P(send|recv)_init|Prequest\.(Pready(_range|_list)?|Parrived)": partitioned,
    rf"\w*[Cc]omm\.(?!i){COLLECTIVE}": collective,
    r"Win\.((?i:r?(put|get|(get_)?accumulate))|Fetch_and_op|Compare_and_swap)": one_sided,
    rf"Win\.({'|'.join(EPOCHS)})": one_sided,
    r"\w*[Cc]omm\.(Clone|(Dup|Idup|Split|Create(?!_keyval|_errhandler))\w*|Sub|Merge)": constructor,
    r"Win\.(Allocate\w*|Create(_dynamic)?)": constructor,
    rf"File\.((?i:i?(read|write))\w*|Open|{'|'.join(FILE_SETTINGS)})": file_access,
}


def write_loop(call: str, size: int = 8, variation: str = "") -> Loop | None:
    """The loop of `call`, or `None` if no recipe has its name."""
    for pattern, recipe in RECIPES.items():
        if re.fullmatch(pattern, call):
            loop = Loop(call, size, variation)
            recipe(loop)
            return loop
    return None


def is_awaited(method: Any) -> bool:
    returned = str(inspect.signature(method).return_annotation)
    return inspect.iscoroutinefunction(method) or bool(re.search("Coroutine|Awaitable", returned))


def public_calls() -> Iterator[str]:
    """Each public method of the classes that communicate, under the first class that has it.

    A method that only raises, to say that it is not supported, is left out.
    """
    classes = [MPI.Comm, MPI.Intracomm, MPI.Intercomm, MPI.Topocomm, MPI.Cartcomm, MPI.Graphcomm]
    others = ["Distgraphcomm", "Request", "Prequest", "Message", "Win", "File"]
    classes += [getattr(MPI, name) for name in others if hasattr(MPI, name)]
    seen: dict[type, set[str]] = {}
    for owner in classes:
        inherited = {name for base in owner.__mro__ for name in seen.get(base, ())}
        seen[owner] = set()
        for name in dir(owner):
            if name.startswith("_") or name in inherited:
                continue
            method = getattr(owner, name)
            if inspect.isroutine(method) and "NoReturn" not in str(
                getattr(method, "__annotations__", {}).get("return")
            ):
                seen[owner].add(name)
                yield f"{owner.__name__}.{name}"
