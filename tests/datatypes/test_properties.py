"""Random nested types behave as a naive type map does. Set DATATYPE_SEED to draw others."""

import itertools
import os
import pickle
import random

import numpy as np
import pytest

import aiompi as MPI
from aiompi.datatypes import indexed
from aiompi.datatypes.buffers import overlapping, place
from aiompi.datatypes.dataloop_encoding import rebuild
from aiompi.leaf.memory import Span

from ..differential.scenarios.recipes import build, draw
from .model import BASICS, model_of, width

SEED = int(os.environ.get("DATATYPE_SEED", "0"))
SLICED = {"AIOMPI_EAGER_LIMIT": "256", "AIOMPI_SLICE_SIZE": "1K"}


class Case:
    """`count` items of a type, placed so that they touch both ends of `memory`."""

    def __init__(self, dice, recipe, count):
        self.dice, self.recipe = dice, recipe
        self.model = model_of(recipe).items(count)
        places = self.model.places()
        self.origin = -int(places.min()) if places.size else 0
        self.places = places + self.origin
        self.length = int(self.places.max(initial=-1)) + 1
        self.memory = np.frombuffer(dice.randbytes(self.length), "u1")
        self.packed = self.memory[self.places]
        self.datatype = build(MPI, recipe).Create_hindexed([count], [self.origin]).Commit()
        self.overlapping = len(set(places.tolist())) < places.size

    def unpacked(self):
        expected = np.zeros(self.length, "u1")
        expected[self.places] = self.packed
        return expected


def recipes(name, number, basics=tuple(BASICS)):
    dice = random.Random(f"{name} {SEED}")
    for _ in range(number):
        recipe = draw(dice, basics, dice.randint(1, 4), least=dice.randint(0, 1))
        datatype = build(MPI, recipe)
        if datatype.size < 3000 and max(abs(datatype.extent), datatype.true_extent) < 50_000:
            yield dice, recipe


def cases(name, number, basics=tuple(BASICS)):
    for dice, recipe in recipes(name, number, basics):
        yield Case(dice, recipe, dice.choice([1, 1, 2, 3, 9]))


def test_sizes_and_bounds_are_the_models():
    for _, recipe in recipes("bounds", 500):
        datatype, model = build(MPI, recipe), model_of(recipe)
        places = model.places()
        true = (places.min(), places.max() + 1) if places.size else (0, 0)
        for each in datatype, pickle.loads(pickle.dumps(datatype)):
            assert (each.size, each.lb, each.ub) == (places.size, model.lb, model.ub), recipe
            assert (each.true_lb, each.true_ub) == true, recipe


def test_decode_gives_what_makes_the_type_again():
    for _, recipe in recipes("decode", 100):
        datatype = build(MPI, recipe).Commit()
        base, combiner, arguments = datatype.decode()
        again = getattr(base, f"Create_{combiner.lower()}")(**arguments).Commit()
        assert again._describe() == datatype._describe(), recipe


def test_packing_stops_and_resumes_at_any_byte():
    for case in cases("cuts", 300):
        size, item_layout = case.places.size, rebuild(case.datatype._describe())
        cuts = sorted([0, size, *(case.dice.randint(0, size) for _ in range(6))])
        slices = case.dice.sample(list(itertools.pairwise(cuts)), len(cuts) - 1)
        packed, back = np.zeros(size, "u1"), np.zeros(case.length, "u1")
        source, target = (place(Span(each), 0, 1, item_layout) for each in (case.memory, back))
        for start, stop in slices:
            source.read_into(start, Span(packed), start, stop - start)
            target.write(start, Span(packed), start, stop - start)
        assert np.array_equal(packed, case.packed), (case.recipe, cuts)
        assert np.array_equal(back, case.unpacked()), (case.recipe, cuts)


def test_pack_and_external32_give_the_models_bytes():
    for case in cases("pack", 200):
        items, size = [case.memory, 1], case.places.size
        packed, portable = np.zeros((2, size + 1), "u1")
        assert case.datatype.Pack(items, packed, 1) == size + 1
        assert case.datatype.Pack_external("external32", items, portable, 1) == size + 1
        assert np.array_equal(packed[1:], case.packed), case.recipe
        expected = case.memory[case.model.external_places() + case.origin]
        assert np.array_equal(portable[1:], expected), case.recipe
        if not case.overlapping:
            first, second = np.zeros((2, case.length), "u1")
            case.datatype.Unpack(packed, 1, [first, 1])
            case.datatype.Unpack_external("external32", portable, 1, [second, 1])
            assert first.tobytes() == second.tobytes() == case.unpacked().tobytes(), case.recipe


def test_a_buffer_that_is_one_byte_short_at_either_end_is_refused():
    for case in cases("short", 100):
        if case.length:
            early = case.datatype.Create_hindexed([1], [-1]).Commit()
            for datatype, memory in (case.datatype, case.memory[:-1]), (early, case.memory):
                with pytest.raises(ValueError, match="outside the buffer"):
                    datatype.Pack([memory, 1], bytearray(case.places.size), 0)


def test_elements_are_counted_in_a_partial_item():
    for case in cases("elements", 100):
        ends = [0, *itertools.accumulate(width(name) for name, _ in case.model.entries)]
        status = MPI.Status()
        for nbytes in [case.dice.choice(ends), case.dice.randint(0, ends[-1])]:
            status.count = nbytes
            expected = ends.index(nbytes) if nbytes in ends else MPI.UNDEFINED
            assert status.Get_elements(case.datatype) == expected, (case.recipe, nbytes)
        elements = case.dice.randrange(len(ends))
        status.Set_elements(case.datatype, elements)
        assert status.count == ends[elements], case.recipe


@pytest.mark.ranks(2, transport=["shm", "tcp"], env=SLICED, timeout=60)
async def test_a_type_matches_a_flat_one_with_its_signature(comm):
    other = 1 - comm.rank
    for case in cases("signature", 80):
        names = [name for name, _ in case.model.entries]
        starts = list(itertools.accumulate(map(width, names), initial=0))[:-1]
        fields = [getattr(MPI, name) for name in names]
        flat = MPI.Datatype.Create_struct([1] * len(names), starts, fields).Commit()
        packed, back = np.zeros_like(case.packed), np.zeros_like(case.memory)
        await comm.Sendrecv([case.memory, 1, case.datatype], other, recvbuf=[packed, 1, flat])
        assert np.array_equal(packed, case.packed), case.recipe
        if not case.overlapping:
            await comm.Sendrecv([packed, 1, flat], other, recvbuf=[back, 1, case.datatype])
            assert np.array_equal(back, case.unpacked()), case.recipe


@pytest.mark.ranks(2, transport=["shm", "tcp"], env=SLICED, timeout=60)
async def test_reductions_and_windows_touch_just_the_types_elements(comm):
    other = 1 - comm.rank
    for make in MPI.Win.Allocate, lambda size, comm: MPI.Win.Create(bytearray(size), comm=comm):
        win = await make(1 << 19, comm=comm)
        exposed = np.frombuffer(win.tomemory(), "u1")
        for case in cases("windows", 40, ["SHORT"]):
            if case.overlapping:
                continue
            doubled = np.zeros(case.length, "u1")
            doubled[case.places] = (2 * case.packed.view("i2")).view("u1")
            total, old, got = np.zeros((3, case.length), "u1")
            origin, target = [case.memory, 1, case.datatype], (0, 1, case.datatype)
            await comm.Allreduce(origin, [total, 1, case.datatype])
            assert np.array_equal(total, doubled), case.recipe
            exposed[:] = 0
            await win.Fence()
            await win.Put(origin, other, target)
            await win.Fence()
            await win.Get_accumulate(case.packed.view("i2"), [old, 1, case.datatype], other, target)
            await win.Fence()
            await win.Get([got, 1, case.datatype], other, target)
            await win.Fence()
            assert np.array_equal(old, case.unpacked()), case.recipe
            assert got.tobytes() == exposed[: case.length].tobytes() == doubled.tobytes()
            assert not exposed[case.length :].any()
        await win.Free()


def test_a_type_is_seen_to_overlap_just_when_it_does():
    for case in cases("overlap", 200):
        assert overlapping(case.datatype._ready().dataloop) == case.overlapping, case.recipe


def test_an_indexed_type_is_the_same_when_numpy_builds_it(monkeypatch):
    def facts(least, old, lengths, displacements):
        monkeypatch.setattr(indexed, "MANY_BLOCKS", least)
        made = old.Create_indexed(lengths, displacements)
        typemap, packed = made._map(), bytearray(made.size)
        memory = np.arange(made.true_extent, dtype="u4").astype("u1")
        made.Create_hindexed([1], [-made.true_lb]).Commit().Pack([memory, 1], packed, 0)
        loop = typemap.dataloop
        shape = type(loop), loop.size, loop.low, loop.high, loop.overlapping, loop.interleaved
        return typemap[1:], shape, packed

    for dice, recipe in recipes("indexed", 200):
        old = build(MPI, recipe)
        for longest in 1, 3:
            lengths = [dice.randint(longest == 1, longest) for _ in range(dice.randint(1, 8))]
            gaps = dice.choice([[0], [2], [0, 1], [-2, 0, 3]])
            starts = list(itertools.accumulate(each + dice.choice(gaps) for each in [0, *lengths]))
            arguments = old, lengths, starts[:-1]
            assert facts(1, *arguments) == facts(100, *arguments), (recipe, arguments)
