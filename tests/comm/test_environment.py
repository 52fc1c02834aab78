"""The small calls about the clock, the library, threads, memory and error codes."""

import asyncio
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate


def test_wtime_is_the_monotonic_clock():
    assert time.monotonic() <= MPI.Wtime() <= time.monotonic()
    assert 0 < MPI.Wtick() <= 1e-3


async def test_wtime_is_virtual_in_a_simulation():
    async def main(comm):
        start = MPI.Wtime()
        await asyncio.sleep(3600)
        return MPI.Wtime() - start, MPI.Is_initialized(), MPI.Is_finalized()

    assert await simulate(main, ranks=2, seed=1) == [(pytest.approx(3600), True, False)] * 2


def test_the_worlds_name_kind_and_largest_tag_need_no_join():
    world = MPI.COMM_WORLD
    assert (world.name, world.is_intra, world.is_topo) == ("MPI_COMM_WORLD", True, False)
    assert world.Get_attr(MPI.TAG_UB) == 2**63 - 1
    with pytest.raises(ValueError, match="COMM_NULL"):
        MPI.COMM_NULL.Get_attr(MPI.TAG_UB)


def test_the_library_describes_itself():
    name, version = MPI.get_vendor()
    assert MPI.Get_library_version() == f"{name} {'.'.join(map(str, version))}"
    assert MPI.Get_version() == (MPI.VERSION, MPI.SUBVERSION) == (4, 1)
    assert MPI.Get_processor_name() == socket.gethostname()
    assert MPI.Pcontrol(1) is None


def test_initialized_and_finalized_follow_joining_and_leaving():
    program = """
import asyncio, aiompi as MPI
async def main():
    for step in (MPI.Init_thread, MPI.Finalize, MPI.Init, MPI.Finalize):
        print(int(MPI.Is_initialized()), int(MPI.Is_finalized()), await step())
asyncio.run(main())
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=30)
    assert output.splitlines() == [f"0 0 {MPI.THREAD_MULTIPLE}", "1 0 None", "1 1 None", "1 0 None"]


@pytest.mark.ranks(1)
async def test_only_the_thread_that_joined_is_the_main_one(comm):
    assert MPI.Query_thread() == MPI.THREAD_MULTIPLE
    assert MPI.Is_thread_main()
    assert not await asyncio.to_thread(MPI.Is_thread_main)


@pytest.mark.ranks(1)
async def test_allocated_memory_is_an_untyped_buffer(comm):
    memory = MPI.Alloc_mem(16)
    await comm.Sendrecv(np.array([1.5, 2.5]), 0, recvbuf=memory)
    array = np.frombuffer(memory)
    MPI.Free_mem(memory)
    assert array.tolist() == [1.5, 2.5]


def test_only_allocated_memory_can_be_freed_and_only_once():
    memory = MPI.Alloc_mem(0)
    MPI.Free_mem(memory)
    for bad in (memory, bytearray(1), memoryview(b"x")):
        with pytest.raises(TypeError, match="not from Alloc_mem, or was freed"):
            MPI.Free_mem(bad)
    with pytest.raises(ValueError, match="size is -1"):
        MPI.Alloc_mem(-1)
    with pytest.raises(MPI.MPIError) as caught:
        MPI.Alloc_mem(2**62)
    assert caught.value.Get_error_class() == MPI.ERR_NO_MEM


def test_addresses_are_those_of_the_first_element():
    data = bytearray(32)
    array = np.frombuffer(data)
    assert MPI.Aint_diff(MPI.Get_address(array[2:]), MPI.Get_address(data)) == 16
    assert MPI.Aint_add(MPI.Get_address(data), 8) == MPI.Get_address(memoryview(data)[8:])
    with pytest.raises(TypeError, match="is a list; give a buffer"):
        MPI.Get_address([1])


def test_a_program_can_add_and_remove_error_codes():
    kind = MPI.Add_error_class()
    code = MPI.Add_error_code(kind)
    assert MPI.ERR_LASTCODE < kind < code
    assert (MPI.Get_error_class(code), MPI.Get_error_string(code)) == (kind, "")
    MPI.Add_error_string(code, "out of cheese")
    error = MPI.Exception(code)
    assert (error.error_code, error.error_class, str(error)) == (code, kind, "out of cheese")
    for call, words in (
        (lambda: MPI.Remove_error_class(kind), "remove them first"),
        (lambda: MPI.Remove_error_code(kind), "is a class"),
        (lambda: MPI.Add_error_code(code), "give an ERR_ constant"),
        (lambda: MPI.Add_error_string(MPI.ERR_ARG, "mine"), "give one from Add_error_class"),
    ):
        with pytest.raises(ValueError, match=words):
            call()
    MPI.Remove_error_string(code)
    MPI.Remove_error_code(code)
    MPI.Remove_error_class(kind)
    assert MPI.Get_error_class(code) == MPI.ERR_UNKNOWN


def test_leaving_deletes_the_attributes_of_comm_self():
    gone = []

    async def main(comm):
        keyval = MPI.Comm.Create_keyval(None, lambda *call: gone.append(MPI.Is_finalized()))
        MPI.COMM_SELF.Set_attr(keyval, 1)

    MPI.run(main)
    assert gone == [False]
