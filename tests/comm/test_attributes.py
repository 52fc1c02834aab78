"""Names, hints and cached attributes."""

import pytest

import aiompi as MPI

pytestmark = pytest.mark.ranks(3, simulate=True)


async def test_only_predefined_communicators_start_with_a_name(comm):
    assert (comm.name, MPI.COMM_SELF.name) == ("MPI_COMM_WORLD", "MPI_COMM_SELF")
    assert MPI.COMM_NULL.Get_name() == "MPI_COMM_NULL"
    comm.name = f"world of {comm.rank}"
    duplicate = await comm.Dup()
    assert (MPI.COMM_WORLD.name, duplicate.name) == (f"world of {comm.rank}", "")
    duplicate.Set_name("x" * 1000)
    assert len(MPI.Comm(duplicate).name) == MPI.MAX_OBJECT_NAME - 1
    with pytest.raises(TypeError, match="name is 3; give a str"):
        comm.Set_name(3)


async def test_hints_are_copied_in_and_out_and_not_inherited(comm):
    info = MPI.Info.Create({"a": "1"})
    duplicate = await comm.Dup_with_info(info)
    info["a"] = duplicate.info["a"] = "changed"
    duplicate.info = MPI.Info.Create({"b": "2"})
    assert dict(duplicate.Get_info()) == {"a": "1", "b": "2"}
    assert dict((await duplicate.Dup()).info) == {}
    with pytest.raises(TypeError, match=r"Info\.Create"):
        duplicate.Set_info({"a": "1"})


async def test_predefined_attributes_can_only_be_read(comm):
    await comm.sendrecv(1, comm.rank, sendtag=comm.Get_attr(MPI.TAG_UB))
    assert (await comm.Dup()).Get_attr(MPI.TAG_UB) >= 2**31 - 1
    keys = (MPI.IO, MPI.UNIVERSE_SIZE, MPI.APPNUM, MPI.LASTUSEDCODE)
    assert [comm.Get_attr(key) for key in keys] == [MPI.ANY_SOURCE, 3, 0, MPI.ERR_LASTCODE]
    names = set(await comm.allgather(MPI.Get_processor_name()))
    assert comm.Get_attr(MPI.WTIME_IS_GLOBAL) == (len(names) == 1)
    with pytest.raises(ValueError, match="predefined") as caught:
        comm.Set_attr(MPI.TAG_UB, 1)
    assert caught.value.Get_error_class() == MPI.ERR_KEYVAL


@pytest.mark.parametrize(
    ("copy_fn", "copy"),
    [
        (None, None),
        (False, None),
        (True, 5),
        (lambda comm, keyval, value: value + comm.size, 8),
        (lambda comm, keyval, value: NotImplemented, None),
    ],
    ids=["none", "false", "true", "function", "declining"],
)
async def test_the_copy_callback_decides_what_a_duplicate_gets(comm, copy_fn, copy):
    keyval = MPI.Comm.Create_keyval(copy_fn)
    comm.Set_attr(keyval, 5)
    assert (await comm.Dup()).Get_attr(keyval) == copy
    assert (await comm.Split()).Get_attr(keyval) is None


async def test_idup_copies_the_attributes_as_they_were_when_it_started(comm):
    keyval = MPI.Comm.Create_keyval(True)
    comm.Set_attr(keyval, "before")
    duplicate, request = await comm.Idup()
    comm.Set_attr(keyval, "after")
    await request
    assert duplicate.Get_attr(keyval) == "before"


async def test_the_delete_callback_sees_each_value_that_goes(comm):
    gone = []
    first, second = (
        MPI.Comm.Create_keyval(
            delete_fn=lambda comm, keyval, value: gone.append((comm.size, value))
        )
        for _ in range(2)
    )
    duplicate = await comm.Dup()
    for value in ("replaced", "deleted"):
        duplicate.Set_attr(first, value)
    duplicate.Delete_attr(first)
    duplicate.Delete_attr(first)
    duplicate.Set_attr(first, "older")
    duplicate.Set_attr(second, "newer")
    duplicate.Free()
    assert gone == [(3, "replaced"), (3, "deleted"), (3, "newer"), (3, "older")]


async def test_an_attribute_outlives_its_freed_keyval(comm):
    gone = []
    keyval = MPI.Comm.Create_keyval(delete_fn=lambda *call: gone.append(call[2]))
    comm.Set_attr(keyval, 1)
    assert MPI.Comm.Free_keyval(keyval) == MPI.KEYVAL_INVALID
    assert comm.Get_attr(keyval) == 1
    comm.Delete_attr(keyval)
    assert gone == [1]
    for bad in (keyval, MPI.KEYVAL_INVALID):
        with pytest.raises(ValueError, match="unknown or freed"):
            comm.Get_attr(bad)


async def test_a_copy_callback_that_raises_fails_dup_everywhere_and_leaks_no_copy(comm):
    gone = []
    comm.Set_attr(MPI.Comm.Create_keyval(True, lambda *call: gone.append(call[2])), "copy")
    comm.Set_attr(MPI.Comm.Create_keyval(lambda comm, keyval, value: 1 / comm.rank), None)
    with pytest.raises(MPI.MPIError if comm.rank else ZeroDivisionError, match="division"):
        await comm.Dup()
    assert gone == ["copy"]
    assert await comm.allreduce(1) == 3


async def test_a_delete_callback_that_raises_keeps_the_communicator(comm):
    excuses = [None]
    duplicate = await comm.Dup()
    duplicate.Set_attr(MPI.Comm.Create_keyval(None, lambda *call: excuses[1]), 1)
    with pytest.raises(IndexError):
        duplicate.Free()
    await duplicate.Barrier()
    excuses.append(None)
    duplicate.Free()
    assert not duplicate


async def test_a_callback_must_be_a_plain_function(comm):
    async def never_awaited(comm, keyval, value):
        return value

    for callback in (never_awaited, 3):
        with pytest.raises(TypeError, match="plain function"):
            MPI.Comm.Create_keyval(delete_fn=callback)
