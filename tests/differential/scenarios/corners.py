"""Bad input, null handles, callbacks and subclasses. Only the blocking form plays this."""

import copy
import operator
import pickle

import numpy as np

import aiompi as MPI

ERRORS = {getattr(MPI, name): name for name in dir(MPI) if name.startswith("ERR_")}


def ints(count=4):
    return np.arange(count, dtype="i")


def shown(value):
    if isinstance(value, MPI.Status):
        return value.source, value.tag, value.count, value.Is_cancelled()
    if type(value) in (list, tuple):
        return [shown(each) for each in value]
    if hasattr(value, "py2f") or isinstance(value, MPI.buffer):
        return type(value).__name__, bool(value)
    return value


def outcome(function, *arguments):
    try:
        return shown(function(*arguments))
    except MPI.Exception as error:
        return type(error).__name__, ERRORS[error.Get_error_class()]
    except Exception as error:
        return type(error).__name__


def transfer(sent, received):
    comm = MPI.COMM_SELF.Dup()
    status = MPI.Status()
    comm.Sendrecv(sent, 0, 0, received, 0, 0, status)
    comm.Free()
    return status.count, received


def fail(*arguments):
    raise ZeroDivisionError


class Unloadable:
    def __reduce__(self):
        return fail, ()


def bad_input():
    comm, group, info = MPI.COMM_SELF, MPI.COMM_SELF.group, MPI.Info.Create()
    for dest, tag in (5, 0), (None, 0), (2**40, 0), (0, -5), (0, 2**40), (MPI.PROC_NULL, 0.5):
        yield comm.Send, ints(), dest, tag
    records, swapped = np.zeros(2, "i,i"), np.arange(2, dtype=">i4")
    for spec in (
        *(None, 1, "abc", [], [ints()], [1, 2], ints(8)[::2], records, swapped, ints(8)),
        *([None, 1, MPI.INT], [ints(), -1, MPI.INT], [ints(), 1, -1, MPI.INT], [ints(), "zz"]),
        *([ints(), 2, 1], [bytes(3), MPI.INT], [ints(), 1, MPI.DATATYPE_NULL]),
        *([ints(), 1, MPI.INT.Create_contiguous(2)], [ints(), 0, MPI.DATATYPE_NULL]),
    ):
        yield transfer, spec, ints()
    yield transfer, ints(), bytes(16)
    for other in ints(5), np.zeros(4, "f"), None:
        yield comm.Allreduce, ints(), other
    for op in None, max, MPI.OP_NULL, MPI.MAXLOC:
        yield comm.Allreduce, ints(), ints(), op
    for value in (lambda: 1), (each for each in ()), Unloadable():
        yield comm.bcast, value
        yield comm.sendrecv, value, 0
    yield from [(comm.Bcast, ints(), 5), (comm.scatter, [1, 2]), (comm.scatter, 1)]
    yield from [(comm.Gatherv, ints(), [ints(), [4, 4]]), (comm.Create, None), (comm.Dup, 1)]
    yield from [(comm.Create_cart, [1], [1, 1]), (MPI.Intercomm, comm), (MPI.Comm, 1)]
    yield from [(group.Incl, [5]), (group.Incl, ["a"]), (info.Delete, "a"), (info.Set, "a", 1)]
    yield from [(MPI.INT.Create_contiguous, -1), (MPI.INT.Create_indexed, [1], [1, 2])]
    yield from [(MPI.Datatype.fromcode, "zz"), (MPI.Request.Waitall, [None]), (MPI.Init,)]
    yield from [(MPI.Win.Create, b"read-only"), (MPI.File.Open, comm, "/no/such/file")]


def memory_order():
    fortran, records = np.asfortranarray(ints(6).reshape(2, 3)), np.ones(2, "i,i")
    column = MPI.INT.Create_vector(3, 1, 3).Commit()
    for sent in (
        *(
            np.array(["a", "b"]),
            fortran,
            np.ones(6, "f"),
            [records, MPI.BYTE],
            [ints(2).astype(">i4"), MPI.INT],
        ),
        [ints(9).reshape(3, 3)[0, 1:], 1, column],
    ):
        yield transfer, sent, np.zeros((2, 3), "i")


def handles():
    for name in ["COMM", "DATATYPE", "OP", "GROUP", "REQUEST", "ERRHANDLER", "WIN"]:
        null = getattr(MPI, f"{name}_NULL")
        yield from [(null.Free,), (null.free,), (hash, null), (operator.eq, null, type(null)())]
    for constant in MPI.COMM_WORLD, MPI.INT, MPI.SUM, MPI.GROUP_EMPTY, MPI.MESSAGE_NO_PROC:
        other = type(constant)(constant)
        yield operator.is_, pickle.loads(pickle.dumps(constant)), constant
        yield operator.eq, copy.copy(other), constant
        yield from [(other.free,), (bool, other), (constant.free,), (bool, constant)]
    yield from [(MPI.INT.Free,), (MPI.SUM.Free,), (MPI.COMM_WORLD.Free,)]
    yield from [(MPI.REQUEST_NULL.cancel,), (copy.copy, MPI.COMM_SELF.Dup())]
    for name in ["Waitall", "Testall", "Waitany", "Testany", "Waitsome", "testsome", "waitall"]:
        yield getattr(MPI.Request, name), [MPI.REQUEST_NULL] * 2
    own = type("Own", (MPI.Intracomm,), {})(MPI.COMM_SELF)
    yield from [(own.Dup,), (own.Split,), (own.Create_cart, [1]), (own.f2py, own.py2f())]
    yield from [(MPI.Alloc_mem, 8), (repr, MPI.IN_PLACE), (operator.eq, MPI.Exception(3), 3)]


def requests(comm, game):
    other, statuses = 1 - comm.rank, []
    waiting = comm.Irecv(ints(), other, 9)
    game.note("equal", waiting == MPI.Request(waiting), waiting.cancel(), waiting.Wait())
    pair = [comm.Irecv(ints(), other, 1), comm.irecv(source=other, tag=2)]
    game.note("results", comm.Send(ints(), other, 1), comm.send("text", other, 2))
    game.note("all", MPI.Request.waitall(pair, statuses), shown(statuses), shown(pair))
    sent, space, status = comm.isend({"a": 1}, other), bytearray(99), MPI.Status()
    game.note("as bytes", comm.Recv(space, other, 0, status), shown(status), space, sent.wait())
    for value in bytes(200_000), [0.5] * 20_000, {"a": np.arange(20_000.0).reshape(100, 200).T}:
        sent = comm.isend(value, other)
        comm.Probe(other, 0, status)
        comm.Recv(space := bytearray(status.count), other)
        game.note("long", space, sent.wait(), len(comm.sendrecv(value, other)))
    sent = comm.Isend(pickle.dumps([comm.rank]), other)
    game.note("as an object", comm.recv(None, other), sent.Wait())
    MPI.pickle.__init__(lambda value: repr(value).encode(), lambda data: data.tobytes())
    game.note("serializer", comm.sendrecv([1], other))
    MPI.pickle.__init__()


def callbacks(comm, game):
    seen = []

    def copy_inner(outer, keyval, inner):
        seen.append(shown(outer))
        return inner.Dup()

    keyval = MPI.Comm.Create_keyval(copy_inner, lambda outer, keyval, inner: inner.Free())
    outer = comm.Create_cart([2])
    outer.Set_attr(keyval, comm.Dup())
    second = outer.Dup()
    inner = second.Get_attr(keyval)
    game.note("inner", inner.allreduce(1), second.Free(), outer.Free(), shown(inner), seen)
    alone = MPI.COMM_SELF.Dup()
    alone.Set_attr(MPI.Comm.Create_keyval(fail), 1)
    alone.Set_errhandler(MPI.ERRORS_RETURN)
    game.note("raising", outcome(alone.Dup))
    alone.Set_errhandler(MPI.Comm.Create_errhandler(lambda comm, code: seen.append(type(comm))))
    game.note("handler", outcome(alone.Send, ints(), 5), seen[-1].__name__)

    def add(left, right, datatype):
        assert (type(left), type(datatype)) == (MPI.buffer, MPI.Datatype)
        np.frombuffer(right, datatype.typechar)[:] += np.frombuffer(left, "i")

    total = ints()
    functions = add, lambda left, right, datatype: add(left, right, datatype)
    comm.Allreduce(ints(), total, MPI.Op.Create(functions[comm.rank], True))
    game.note("functions", total, comm.allreduce(2, (operator.add, lambda x, y: x + y)[comm.rank]))


def windows(comm, game):
    win = MPI.Win.Create(memory := np.zeros(4, "f"), 4, comm=comm)
    game.note("put", win.Fence(), win.Accumulate(ints(), 1 - comm.rank), win.Fence())
    game.note("memory", shown(win.tomemory()), memory.view("i"), win.Free())


async def play(comm, game):
    for cases in bad_input, memory_order, handles:
        for number, (function, *arguments) in enumerate(cases()):
            game.note(f"{cases.__name__} {number}", outcome(function, *arguments))
    for part in requests, callbacks, windows:
        part(comm, game)
