"""Files: every kind of access under random views, with the bytes that each leaves in the file.

MPICH 5.0 gives external32 wrong sizes for 8-byte integers and crashes on structs, so those are left
out here.
"""

from pathlib import Path

import numpy as np
from game import blank, datatype

import aiompi as MPI

CREATE = MPI.MODE_RDWR | MPI.MODE_CREATE
CLASSES = {getattr(MPI, name): name for name in dir(MPI) if name.startswith("ERR_")}
FORMS = ["", "_at", "_all", "_at_all", "I", "I_at", "I_all", "I_at_all", "_all*", "_at_all*"]


async def play(comm, game):
    path = Path(game.transcript.name).with_name("file")
    file = await MPI.File.Open(comm, path, CREATE)
    for form in FORMS * 2:
        await round_trip(comm, game, file, path, form)
    await shared_pointer(comm, game, file, path)
    await file.Close()
    await modes(comm, game, path)


def filetype_of(comm, game, etype):
    """One of several ways to divide a file among the ranks."""
    dice, size, rank = game.dice, comm.size, comm.rank
    rows, columns, run = dice.randint(1, 20), dice.randint(1, 9), dice.randint(1, 4)
    order = dice.choice([MPI.ORDER_C, MPI.ORDER_F])
    owners = np.array([*range(size), *(dice.randrange(size + 1) for _ in range(40))])
    own = np.flatnonzero(owners == rank).tolist()
    cyclic = [MPI.DISTRIBUTE_NONE, MPI.DISTRIBUTE_CYCLIC], [MPI.DISTRIBUTE_DFLT_DARG, run]
    return dice.choice(
        [
            etype.Create_subarray(
                [rows, size * columns], [rows, columns], [0, rank * columns], order
            ),
            etype.Create_darray(
                size, rank, [rows, size * run + columns], *cyclic, [1, size], order
            ),
            etype.Create_indexed_block(1, own).Create_resized(0, len(owners) * etype.extent),
        ]
    ).Commit()


async def access(file, verb, form, offset, buffer):
    """Make the call that `form` names, and return the status. A star means the split form."""
    status, suffix = MPI.Status(), form.strip("I*")
    arguments = (offset, buffer) if "_at" in form else (buffer,)
    if suffix in ("", "_all"):
        await file.Seek(offset)
    if form.startswith("I"):
        request = await getattr(file, f"I{verb.lower()}{suffix}")(*arguments)
        await request.Wait(status)
    elif form.endswith("*"):
        await getattr(file, f"{verb}{suffix}_begin")(*arguments)
        await getattr(file, f"{verb}{suffix}_end")(buffer, status)
    else:
        await getattr(file, f"{verb}{suffix}")(*arguments, status)
    return status


async def note_bytes(comm, game, file, path, label):
    await file.Sync()
    await comm.Barrier()
    game.note(label, await file.Get_size(), np.fromfile(path, "u1"))
    await comm.Barrier()


async def round_trip(comm, game, file, path, form):
    code, disp, offset = game.dice.choice("bhifdD"), game.dice.randrange(20), game.dice.randrange(3)
    # MPICH's nonblocking calls don't all convert.
    datareps = ["native", "internal"] + ["external32"] * 2 * (not form.startswith("I"))
    etype, datarep = datatype(code), game.dice.choice(datareps)
    filetype = filetype_of(comm, game, etype)
    count = game.dice.randint(1, 3) * filetype.size // etype.size
    await file.Set_size(0)
    await file.Set_size(disp + 7 * filetype.extent)  # MPICH leaves undefined bytes in new gaps
    await file.Set_view(disp, etype, filetype, datarep)
    await access(file, "Write", form, offset, game.data(count, code))
    await note_bytes(comm, game, file, path, f"{form} of {code} in {datarep}")
    result = blank(2 * count, code)
    spread = [result, 1, etype.Create_vector(count, 1, 2).Commit()]
    spec = spread if datarep == "native" else [result, count, etype]
    status = await access(file, "Read", form, offset, spec)
    game.note("read", result, status.Get_count(etype), file.Get_position())
    await file.Seek(-1, MPI.SEEK_END)
    game.note("end", file.Get_position(), file.Get_byte_offset(offset), file.Get_type_extent(etype))


async def shared_pointer(comm, game, file, path):
    await file.Set_size(0)
    await file.Set_view(3, MPI.INT)
    for form in "_ordered", "_ordered*":
        await access(file, "Write", form, 0, game.data(comm.rank * 2, "i"))
    for rank in range(comm.size):
        await comm.Barrier()
        if rank == comm.rank:
            await file.Write_shared(game.data(3, "i"))
            game.note("shared", await file.Get_position_shared())
    await note_bytes(comm, game, file, path, "ordered")
    for offset, whence in (-8, MPI.SEEK_END), (-9, MPI.SEEK_CUR), (1, MPI.SEEK_SET):
        await file.Seek_shared(offset, whence)
        result = blank(2, "i")
        await file.Read_ordered(result)
        await comm.Barrier()
        game.note("read ordered", result, await file.Get_position_shared())
        await comm.Barrier()
    await file.Seek(-2, MPI.SEEK_END)
    result, status = blank(5, "i"), MPI.Status()
    await file.Read(result, status)
    game.note("past the end", result, status.Get_count(MPI.INT), file.Get_position())
    await comm.Barrier()
    await file.Preallocate(300)
    await note_bytes(comm, game, file, path, "preallocated")


async def error_class(function, *arguments):
    try:
        await function(*arguments)
    except MPI.Exception as error:
        return CLASSES[error.Get_error_class()]
    return None


async def modes(comm, game, path):
    data = np.zeros(1, "u1")
    for amode in MPI.MODE_RDONLY, MPI.MODE_WRONLY | MPI.MODE_APPEND:
        file = await MPI.File.Open(comm, path, amode)
        game.note("opened", file.amode == amode, file.Get_position(), file.group_size)
        game.note("read", await error_class(file.Read_at, 0, data))
        game.note("write", await error_class(file.Write_at, 0, data))
        await file.Close()
    file = await MPI.File.Open(comm, path, MPI.MODE_WRONLY | MPI.MODE_SEQUENTIAL)
    game.note("sequential", await error_class(file.Write, data))
    await file.Write_ordered(data)
    await comm.Barrier()
    await file.Set_view(MPI.DISPLACEMENT_CURRENT, MPI.INT)
    game.note("displacement", file.Get_view()[::3])
    await file.Close()
    exists = await error_class(MPI.File.Open, comm, path, CREATE | MPI.MODE_EXCL)
    game.note("exists", exists if comm.rank == 0 else bool(exists))  # MPICH tells only rank 0 why
    file = await MPI.File.Open(comm, path, MPI.MODE_RDONLY | MPI.MODE_DELETE_ON_CLOSE)
    await file.Close()
    await comm.Barrier()
    game.note("deleted", await error_class(MPI.File.Open, comm, path))
    game.note("delete", await error_class(MPI.File.Delete, path))
