"""Sessions, error handlers, generalized requests, `buffer`, and the ids and copies of handles."""

import copy
import pickle
import socket

import numpy as np

import aiompi as MPI


def outcome(function, *arguments):
    """The result, or the builtin class of the error."""
    try:
        return function(*arguments)
    except (ValueError, TypeError, IndexError, OverflowError, BufferError) as error:
        return next(
            each.__name__
            for each in type(error).__mro__
            if each.__module__ == "builtins" and each is not RuntimeError
        )


async def sessions(comm, game):
    session = await MPI.Session.Init()
    for number in range(session.Get_num_psets()):
        name = session.Get_nth_pset(number)
        group = MPI.Group.Create_from_session_pset(session, name)
        made = await MPI.Intracomm.Create_from_group(group, name)
        game.note(name, session.Get_pset_info(name)["mpi_size"], made.rank, await made.allreduce(1))
        made.Free()
    world = session.Create_group("mpi://WORLD")
    ours, theirs = world.Incl([comm.rank]), world.Excl([comm.rank])
    between = await MPI.Intercomm.Create_from_groups(ours, 0, theirs, 0)
    game.note("between", await between.allgather(comm.rank), "thread_level" in session.Get_info())
    between.Free()
    game.note("session", outcome(pickle.dumps, session), MPI.Session(session) == session)
    await session.Finalize()
    game.note("finalized", bool(session), session == MPI.SESSION_NULL)


async def error_handlers(comm, game):
    twin, seen = await comm.Dup(), []
    handler = MPI.Comm.Create_errhandler(
        lambda handle, code: seen.append((handle == twin, MPI.Get_error_class(code) == MPI.ERR_IO))
    )
    twin.Set_errhandler(handler)
    child = await twin.Dup()
    game.note("set", twin.Get_errhandler() == handler, child.Get_errhandler() == MPI.ERRORS_RETURN)
    game.note("pickle", outcome(pickle.dumps, handler))
    handler.Free()
    twin.Call_errhandler(MPI.ERR_IO)
    child.Call_errhandler(MPI.ERR_IO)
    game.note("called", seen, bool(handler), handler == MPI.ERRHANDLER_NULL)


async def generalized_requests(game):
    calls, status = [], MPI.Status()

    def query(status, *extra, **keywords):
        calls.append(("query", extra, keywords))
        status.tag = 7

    def start():
        free, cancel = (
            lambda *a, n=name, **k: calls.append((n, a, k)) for name in ("free", "cancel")
        )
        return MPI.Grequest.Start(query, free, cancel, (1,), {"two": 2})

    request = start()
    game.note("pending", request.Test(), request.Cancel(), request.Get_status(), calls)
    request.complete("result")
    game.note("complete", request.Cancel(), request.Get_status(status), status.tag, calls)
    game.note("waited", await request.wait(status), status.tag, bool(request), calls)
    calls.clear()
    request = start()
    other = MPI.Grequest(request)
    game.note("freed", request.Free(), list(calls), other.Complete(), calls)
    calls.clear()
    requests = [start(), start()]
    requests[1].Complete()
    game.note("any", await MPI.Request.Waitany(requests), calls)
    requests[0].Complete()
    game.note("all", await MPI.Request.Waitall(requests), calls)


async def buffers(comm, game):
    array = np.arange(6, dtype="i2").reshape(2, 3).T
    whole = MPI.buffer(array)
    part = whole[2:-2]
    game.note("buffer", len(whole), whole[2], whole[-2], MPI.buffer(b"a").obj, list(part))
    game.note("address", whole.address == MPI.Get_address(array), part.address - whole.address)
    part[:] = 0
    part[:2], whole[0] = b"ab", 9
    game.note("written", array, whole.cast("h").tolist(), bytes(whole), whole.tobytes())
    fixed = MPI.buffer.fromaddress(whole.address, 4, True)
    game.note("fixed", fixed.readonly, fixed.obj, bytes(fixed), outcome(fixed.__setitem__, 0, 1))
    for index in (99, "a", slice(0, 4, 2)):
        game.note("get", outcome(whole.__getitem__, index))
    for index, value in ((0, 256), (slice(None), -1), (slice(2), b"abc")):
        game.note("set", outcome(whole.__setitem__, index, value))
    for source in (b"ab", memoryview(bytearray(4))[::2], 3):
        game.note("frombuffer", outcome(MPI.buffer.frombuffer, source))
    game.note("bad", outcome(MPI.buffer.allocate, -1), outcome(MPI.buffer.fromaddress, 0, 1))
    room = MPI.buffer.allocate(8, True)
    await comm.Sendrecv(np.ones(1), 1 - comm.rank, 0, [room, MPI.DOUBLE], 1 - comm.rank)
    game.note("received", bytes(room), room.release(), room.nbytes, room.address, room.obj)


async def ids_and_copies(comm, game):
    grid = await comm.Create_cart([comm.size])
    handles = [comm, MPI.COMM_NULL, grid, MPI.GROUP_EMPTY, MPI.GROUP_NULL, grid.Get_group()]
    handles += [MPI.INFO_ENV, MPI.INFO_NULL, MPI.Info.Create(), MPI.ERRORS_ABORT]
    handles += [MPI.ERRHANDLER_NULL, MPI.SESSION_NULL, MPI.SUM, MPI.OP_NULL, MPI.Op.Create(print)]
    handles += [MPI.INT, MPI.DATATYPE_NULL, MPI.INT.Create_vector(2, 1, 2)]
    request = await comm.Irecv(bytearray(1), comm.rank)
    persistent = comm.Send_init(b"a", comm.rank)
    handles[:0] = [MPI.REQUEST_NULL, MPI.MESSAGE_NULL, MPI.MESSAGE_NO_PROC, MPI.WIN_NULL]
    for handle in request, persistent:
        game.note("request", type(handle).f2py(handle.py2f()) == handle, outcome(copy.copy, handle))
    await persistent.Start()
    status = MPI.Status()
    await MPI.Request.Waitall([request, persistent], [status])
    fields = status.py2f()
    game.note(
        "status",
        fields[MPI.F_SOURCE],
        MPI.Status.f2py(fields).count,
        request.py2f() == MPI.REQUEST_NULL.py2f(),
    )
    for handle in handles:
        kind = type(handle)
        subclass = type("Mine", (kind,), {})
        found = (
            kind.fromhandle(handle.handle),
            kind.f2py(handle.py2f()),
            kind.fromint(handle.toint()),
        )
        game.note(kind.__name__, [(each == handle, bool(each)) for each in found])
        game.note("subclass", subclass(handle) == handle, subclass(handle).handle == handle.handle)
        # mpi4py's copy of a derived datatype, the last handle, loses its subclass.
        for each in [handle] if handle is handles[-1] else [handle, subclass(handle)]:
            copied = outcome(copy.copy, each)
            game.note(
                "copy", copied == "ValueError" or (type(copied) is type(each), copied is each)
            )
    game.note("class", type(MPI.Comm.f2py(MPI.Comm(grid).py2f())).__name__)


async def join(comm, game):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = await comm.bcast(listener.getsockname())
        if comm.rank == 1:
            sock = socket.create_connection(address)
        await comm.Barrier()
        if comm.rank == 0:
            sock = listener.accept()[0]
    with sock:
        joined = await MPI.Comm.Join(sock.fileno())
        sock.sendall(b"after")
        game.note("joined", joined.size, joined.remote_size, await joined.allgather(comm.rank))
        game.note("socket", sock.recv(100))
    await joined.Disconnect()


async def play(comm, game):
    await sessions(comm, game)
    await error_handlers(comm, game)
    await generalized_requests(game)
    await buffers(comm, game)
    await ids_and_copies(comm, game)
    await join(comm, game)
