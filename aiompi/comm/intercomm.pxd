cimport cython
from libc.stdint cimport int64_t

from aiompi._util.coroutine cimport CallCoroutine
from aiompi.collectives.call cimport Call
from aiompi.collectives.data cimport Data, private_buffer
from aiompi.collectives.items cimport object_data
from aiompi.collectives.plans.constructors cimport Constructor, MessageData
from aiompi.collectives.schedule cimport Step
from aiompi.comm.base cimport CommBase
from aiompi.comm.constructors cimport call_name, new_context, new_handle, start
from aiompi.comm.subgroups cimport CreateGroup, checked_members, digest_members, subgroup_context
from aiompi.core.context cimport Context
from aiompi.core.context_table cimport child_id
from aiompi.leaf.memory cimport Span

cdef int ALLGATHERV, BARRIER, CREATE_FROM_GROUPS, LEADERS, LIST, UNTYPED, WORD
cdef str NAME
cdef object JOB_OFFSET

@cython.locals(runs=list)
cpdef list to_runs(object processes)
@cython.locals(index=Py_ssize_t, length=Py_ssize_t, offset=Py_ssize_t)
cpdef list from_runs(list runs)
@cython.locals(rank=int)
cdef int _rank_below(int size, object value, str argument, Context context) except -1
@cython.locals(peer=Context, handle=CommBase)
cdef Context _leaders_context(Context context, object peer_comm, object remote_leader)


cdef class LocalGroup(Constructor):
    cdef int leader
    cdef object error, handle_class

    cdef object raise_if_failed(self)
    cdef object share(self, Call call)
    cdef object describe(self)
    cdef object make_handle(self, object identifier, list remote, list credentials,
                            bint allow_pickle)


cdef class GroupData(MessageData):
    cdef list remote

    @cython.locals(index=Py_ssize_t)
    cdef object pack(self, list runs)
    @cython.locals(index=Py_ssize_t)
    cdef bint take(self, Step step, Span frame, Py_ssize_t at, Py_ssize_t nbytes, int element,
                   int layout, int64_t shape) except -1


cdef class ExchangeGroups(Constructor):
    cdef LocalGroup local
    cdef GroupData groups
    cdef list ours, result

    cdef object share(self, Call call)
    @cython.locals(data=Data, both=list, index=Py_ssize_t)
    cdef object after_exchange(self, Call call)
    @cython.locals(context=Context, remote=list)
    cdef object build(self, object objects)


@cython.locals(exchange=ExchangeGroups)
cpdef object _after_groups(Call call)


cdef class ShareResult(Constructor):
    cdef LocalGroup local
    cdef ExchangeGroups exchange

    cdef object share(self, Call call)
    cdef object build(self, object objects)


@cython.final
cdef class CreateIntercomm:
    cdef LocalGroup local
    cdef ExchangeGroups exchange
    cdef list phases


@cython.locals(context=Context, leaders=Context, call=CreateIntercomm, local=LocalGroup,
               exchange=ExchangeGroups, last=ShareResult, phases=list, may_fail=bint)
cpdef object create_intercomm(CommBase comm, object local_leader, object peer_comm,
                              object remote_leader, object tag, object kind)


cdef class CreateFromGroups(CreateGroup):
    cdef list remote
    cdef object leader, remote_leader

    cdef object check(self)
    @cython.locals(digest=int64_t)
    cdef object share(self, Call call)
    cdef object describe(self)
    cdef object build(self, object objects)


@cython.locals(world=Context, constructor=CreateFromGroups, callers=list)
cpdef object create_from_groups(CommBase comm, tuple local, tuple remote, object tag, object info,
                                object errhandler, object kind)


cdef class Merge(Constructor):
    cdef Context both
    cdef object given, handle_class
    cdef int middle
    cdef bint high

    @cython.locals(number=int)
    cdef object check(self)
    cdef object share(self, Call call)
    @cython.locals(rank=int)
    cdef bint integers_match(self) except -1
    cdef object describe(self)
    cdef object raise_mismatch(self, list descriptions)
    cdef object build(self, object objects)


@cython.locals(constructor=Merge)
cpdef object merge(CommBase comm, object high, object tag, object kind)
