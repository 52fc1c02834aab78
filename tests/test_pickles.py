"""Stored pickles keep loading: those of 0.1.0, and those that are written now.

To make `pickles_0.1.0.txt`, this file was run as a script by a Python that had 0.1.0 installed.
Each line is an expression and its pickle, in base64. Never write that file with a later version.
"""

import base64
import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import aiompi as MPI
import aiompi.errors
from aiompi import darray

STORED = Path(__file__).with_name("pickles_0.1.0.txt")
CONSTANTS = """
    MPI.DOUBLE MPI.INT_INT MPI.DATATYPE_NULL MPI.SUM MPI.MAXLOC MPI.OP_NULL MPI.GROUP_EMPTY
    MPI.GROUP_NULL MPI.IN_PLACE MPI.BOTTOM MPI.BUFFER_AUTOMATIC MPI.COMM_WORLD MPI.COMM_SELF
    MPI.COMM_NULL MPI.INFO_NULL MPI.INFO_ENV MPI.ERRORS_RETURN MPI.ERRHANDLER_NULL darray.COUNT
    darray.COPY MPI.Group MPI.Intracomm
""".split()  # noqa: SIM905
VALUES = [
    "MPI.DOUBLE.Create_vector(2, 1, 3).Commit()",
    "MPI.INT.Create_indexed([1, 2], [4, 0]).Create_resized(-4, 32).Dup()",
    "MPI.INT.Create_subarray([4, 4], [2, 3], [1, 0], MPI.ORDER_F)",
    "MPI.INT.Create_darray(2, 1, [8], [MPI.DISTRIBUTE_CYCLIC], [2], [2])",
    "MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.INT, MPI.DOUBLE])",
    "MPI.Datatype.from_numpy_dtype(np.dtype('i4,f8'))",
    "MPI.Datatype.Create_f90_real(6, 30)",
    "MPI.Op.Create(max, commute=True)",
    "MPI.Op(MPI.PROD)",
    "MPI.Group(MPI.GROUP_EMPTY)",
    "MPI.Intracomm(MPI.COMM_WORLD)",
    "MPI.Cartcomm()",
    "MPI.WIN_NULL",
    "MPI.Info.Create({'key': 'value'})",
    "changed(MPI.Status(), source=3, tag=7, count=24)",
    "MPI.Received([1.5], 2, 3)",
    "MPI.MPIError(MPI.ERR_TAG)",
    "MPI.ProcFailedError('failed', [2, 1])",
    "changed(MPI.TruncateError('too long'), source=1, tag=2)",
    "raised(lambda: MPI.INT.Create_contiguous(-1), aiompi.errors.ArgumentValueError)",
    "raised(lambda: darray.Distribution([4], [1], 1), TypeError)",
    "darray.Block([1, 3], grid_axis=1)",
    "darray.Cyclic(2)",
    "darray.Whole()",
    "darray.Distribution((4, 9), [darray.Block([1, 3]), darray.Cyclic(2)], 8, (2, 2, 2))",
]


def changed(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


def raised(call, kind):
    try:
        call()
    except kind as error:
        error.args = ("bad argument",)  # the wording may differ between versions
        return error
    raise AssertionError("the call did not raise")


def make(expression):
    return eval(expression, {**globals(), "aiompi": aiompi, "darray": darray, "np": np})


def described(value):
    """What two equal values share, also where `==` compares handles."""
    if isinstance(value, MPI.Datatype):
        if value.is_named:
            return value.name
        *numbers, inputs = value.Get_contents()
        return value.combiner, numbers, value.size, value.extent, [*map(described, inputs)]
    if isinstance(value, MPI.Op) and not value.is_predefined:
        return value._function, value.Is_commutative()
    if isinstance(value, MPI.Info):
        return value.items()
    if isinstance(value, MPI.MPIError):
        return value.args, vars(value)
    if isinstance(value, darray.Distribution):
        return value, value.axes, value.grid, value.replicas, value.local_shape(7)
    return value


def check(expression, loaded):
    expected = make(expression)
    if expression in CONSTANTS:
        assert loaded is expected
    else:
        assert (type(loaded), described(loaded)) == (type(expected), described(expected))


def stored():
    lines = (line.rpartition(" ") for line in STORED.read_text().splitlines())
    return {expression: base64.b64decode(data) for expression, _, data in lines}


@pytest.mark.parametrize("expression", CONSTANTS + VALUES)
def test_a_pickle_of_the_first_release_loads(expression):
    check(expression, pickle.loads(stored()[expression]))


def test_they_load_in_a_process_that_has_not_imported_aiompi():
    program = (
        "import pickle, sys; assert 'aiompi' not in sys.modules; "
        "pickle.dump([*map(pickle.loads, pickle.load(sys.stdin.buffer))], sys.stdout.buffer)"
    )
    pickles = stored()
    output = subprocess.check_output(
        [sys.executable, "-c", program], input=pickle.dumps([*pickles.values()]), timeout=60
    )
    for expression, loaded in zip(pickles, pickle.loads(output), strict=True):
        check(expression, loaded)


class PublicUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        assert not module.startswith("aiompi") or module in ("aiompi", "aiompi.darray"), name
        return super().find_class(module, name)


@pytest.mark.parametrize("expression", CONSTANTS + VALUES)
def test_a_new_pickle_names_only_public_modules(expression):
    value = make(expression)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        check(expression, PublicUnpickler(io.BytesIO(pickle.dumps(value, protocol))).load())
    check(expression, copy.deepcopy(value))


def test_a_module_that_never_existed_is_not_found():
    with pytest.raises(ModuleNotFoundError):
        pickle.loads(b"caiompi.comm.nothing\nGroup\n.")


if __name__ == "__main__":
    for each in CONSTANTS + VALUES:
        print(each, base64.b64encode(pickle.dumps(make(each))).decode())
