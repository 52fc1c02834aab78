"""For `test_messages`: one rank sends itself the parts of an object, with a damaged header."""

import pickle

from fuzzing import covers, damaged, fuzz
from mpi4py import MPI
from mpi4py.util import _parts

comm, status = MPI.COMM_SELF, MPI.Status()


def received(messages):
    requests = [comm.Isend(each, 0) for each in messages]
    try:
        return _parts.receive(comm, 0, 0, status)
    except pickle.UnpicklingError as error:
        return str(error)
    finally:
        while comm.Iprobe(status=status):
            comm.Recv(bytearray(status.Get_count()))
        MPI.Request.Waitall(requests)


def check(draw):
    parts, sent = [draw.randbytes(draw.randrange(1, 600)), b"one", b"two"], []
    _parts.send(lambda part, *_: sent.append(part), parts, 0, 0)
    size = _parts.HEADER.size
    found = received([damaged(draw, sent[0][:size]).ljust(size)[:size] + sent[0][size:], *sent[1:]])
    assert found == parts or "pkl5" in found
    return found == parts


assert covers(fuzz(500, check), False, True)
plain = (pickle.dumps(bytes(length), 5) for length in range(_parts.BLOCK))
assert "pkl5" in received([next(each for each in plain if len(each) == _parts.BLOCK)])
