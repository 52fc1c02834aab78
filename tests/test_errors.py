"""Errors carry MPI's classes, fit Python's, and survive the trip to another process."""

import pickle

import numpy as np
import pytest

import aiompi as MPI
from aiompi import errors
from aiompi.errors import ErrorClass

CLASSES = {
    MPI.MPIError: MPI.ERR_OTHER,
    MPI.TruncateError: MPI.ERR_TRUNCATE,
    MPI.MismatchError: MPI.ERR_TYPE,
    MPI.ProcFailedError: MPI.ERR_PROC_FAILED,
    MPI.PeerLeftError: MPI.ERR_OTHER,
    MPI.RevokedError: MPI.ERR_REVOKED,
    MPI.DeadlockError: MPI.ERR_OTHER,
    errors.ArgumentValueError: MPI.ERR_ARG,
    errors.ArgumentTypeError: MPI.ERR_ARG,
    errors.UnsupportedError: MPI.ERR_UNSUPPORTED_OPERATION,
}


@pytest.mark.parametrize("kind", CLASSES)
def test_every_error_is_an_mpi_exception_with_its_class_and_text(kind):
    error = kind("what happened")
    assert isinstance(error, MPI.Exception)
    assert error.Get_error_class() == error.error_class == error.Get_error_code() == CLASSES[kind]
    assert str(error) == error.Get_error_string() == error.error_string == "what happened"


@pytest.mark.parametrize("kind", CLASSES)
def test_pickling_keeps_the_type_text_class_and_notes(kind):
    error = kind("what happened")
    error.add_note("on rank 3")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.error_class) == (kind, "what happened", CLASSES[kind])
    assert copy.__notes__ == ["on rank 3"]


def test_pickling_keeps_the_details():
    truncated = MPI.TruncateError("too long")
    truncated.source, truncated.tag = 2, 7
    sent = truncated, MPI.ProcFailedError("died", {9, 1}), MPI.MPIError("no", MPI.ERR_RANK)
    truncated, died, refused = pickle.loads(pickle.dumps(sent))
    assert (truncated.source, truncated.tag) == (2, 7)
    assert died.ranks == [1, 9]
    assert refused.error_class == MPI.ERR_RANK


def test_an_error_can_be_made_from_a_code_as_in_mpi4py():
    error = MPI.Exception(MPI.ERR_TAG)
    assert (error.Get_error_class(), str(error)) == (MPI.ERR_TAG, "MPI_ERR_TAG")
    assert MPI.Get_error_string(MPI.SUCCESS) == "MPI_SUCCESS"


@pytest.mark.parametrize("code", [-1, MPI.ERR_LASTCODE + 1])
def test_a_code_out_of_range_is_of_the_unknown_class(code):
    assert MPI.Get_error_class(code) == MPI.Exception(code).error_class == MPI.ERR_UNKNOWN


def test_every_class_has_its_constant():
    constants = {name[4:]: getattr(MPI, name) for name in dir(MPI) if name.startswith("ERR_")}
    assert constants | {"SUCCESS": MPI.SUCCESS} == dict(ErrorClass.__members__)


def test_an_error_code_may_come_out_of_an_array():
    error = MPI.Exception(np.int32(MPI.ERR_TAG))
    assert (error.Get_error_class(), str(error)) == (MPI.ERR_TAG, "MPI_ERR_TAG")


@pytest.mark.parametrize("call", [MPI.Get_error_class, MPI.Get_error_string])
@pytest.mark.parametrize("code", ["3", 3.5, [3]])
def test_an_error_code_that_is_no_int_is_refused(call, code):
    with pytest.raises(MPI.MPIError, match="give an int"):
        call(code)
