"""Every public name. ``aiompi`` itself loads this module when the first of them is used."""

# Whatever is imported here is exported, so that each name is listed once.
# mypy: implicit-reexport
# ruff: noqa: F401

from typing import TYPE_CHECKING

from aiompi import _LOADED_ALONE
from aiompi._util.attributes import KEYVAL_INVALID, MAX_OBJECT_NAME
from aiompi._util.introspection import make_entry_points
from aiompi.comm.attributes import (
    APPNUM,
    IO,
    LASTUSEDCODE,
    TAG_UB,
    UNIVERSE_SIZE,
    WTIME_IS_GLOBAL,
)
from aiompi.comm.buffered import (
    BSEND_OVERHEAD,
    BUFFER_AUTOMATIC,
    Attach_buffer,
    Detach_buffer,
    Flush_buffer,
    Iflush_buffer,
)
from aiompi.comm.communicator import (
    COMM_NULL,
    COMM_SELF,
    COMM_WORLD,
    Cartcomm,
    Comm,
    Distgraphcomm,
    Graphcomm,
    Intercomm,
    Intracomm,
    Topocomm,
)
from aiompi.comm.environment import (
    MAX_DATAREP_STRING,
    MAX_LIBRARY_VERSION_STRING,
    MAX_PORT_NAME,
    MAX_PROCESSOR_NAME,
    MAX_PSET_NAME_LEN,
    MAX_STRINGTAG_LEN,
    SUBVERSION,
    THREAD_FUNNELED,
    THREAD_MULTIPLE,
    THREAD_SERIALIZED,
    THREAD_SINGLE,
    VERSION,
    Aint_add,
    Aint_diff,
    Alloc_mem,
    Free_mem,
    Get_address,
    Get_hw_resource_info,
    Get_library_version,
    Get_processor_name,
    Get_version,
    Is_thread_main,
    Pcontrol,
    Query_thread,
    Wtick,
    get_vendor,
)
from aiompi.comm.errhandlers import (
    ERRHANDLER_NULL,
    ERRORS_ABORT,
    ERRORS_ARE_FATAL,
    ERRORS_RETURN,
    MAX_ERROR_STRING,
    Add_error_class,
    Add_error_code,
    Add_error_string,
    Errhandler,
    Get_error_class,
    Get_error_string,
    Remove_error_class,
    Remove_error_code,
    Remove_error_string,
)
from aiompi.comm.group import CONGRUENT, GROUP_EMPTY, GROUP_NULL, IDENT, SIMILAR, UNEQUAL, Group
from aiompi.comm.info import INFO_ENV, INFO_NULL, MAX_INFO_KEY, MAX_INFO_VAL, Info
from aiompi.comm.persistent import Prequest
from aiompi.comm.point_to_point import CommPointToPoint as _Calls
from aiompi.comm.point_to_point import Received
from aiompi.comm.probes import MESSAGE_NO_PROC, MESSAGE_NULL, Message
from aiompi.comm.queries import Wtime
from aiompi.core.constants import (
    ANY_SOURCE,
    ANY_TAG,
    CART,
    COMM_TYPE_HW_GUIDED,
    COMM_TYPE_HW_UNGUIDED,
    COMM_TYPE_RESOURCE_GUIDED,
    COMM_TYPE_SHARED,
    DIST_GRAPH,
    GRAPH,
    PROC_NULL,
    ROOT,
    UNDEFINED,
    UNWEIGHTED,
    WEIGHTS_EMPTY,
)
from aiompi.core.requests import REQUEST_NULL, Request
from aiompi.core.status import F_ERROR, F_SOURCE, F_STATUS_SIZE, F_TAG, Status
from aiompi.datatypes.base import (
    COMBINER_CONTIGUOUS,
    COMBINER_DARRAY,
    COMBINER_DUP,
    COMBINER_F90_COMPLEX,
    COMBINER_F90_INTEGER,
    COMBINER_F90_REAL,
    COMBINER_HINDEXED,
    COMBINER_HINDEXED_BLOCK,
    COMBINER_HVECTOR,
    COMBINER_INDEXED,
    COMBINER_INDEXED_BLOCK,
    COMBINER_NAMED,
    COMBINER_RESIZED,
    COMBINER_STRUCT,
    COMBINER_SUBARRAY,
    COMBINER_VALUE_INDEX,
    COMBINER_VECTOR,
    DISTRIBUTE_BLOCK,
    DISTRIBUTE_CYCLIC,
    DISTRIBUTE_DFLT_DARG,
    DISTRIBUTE_NONE,
    ORDER_C,
    ORDER_F,
    ORDER_FORTRAN,
    TYPECLASS_COMPLEX,
    TYPECLASS_INTEGER,
    TYPECLASS_LOGICAL,
    TYPECLASS_REAL,
)
from aiompi.datatypes.buffers import IN_PLACE
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.predefined import *  # noqa: F403
from aiompi.datatypes.specs import BOTTOM
from aiompi.errors import (
    DeadlockError,
    ErrorClass,
    MismatchError,
    MPIError,
    PeerLeftError,
    ProcFailedError,
    RevokedError,
    TruncateError,
)
from aiompi.ops.op import (
    BAND,
    BOR,
    BXOR,
    LAND,
    LOR,
    LXOR,
    MAX,
    MAXLOC,
    MIN,
    MINLOC,
    NO_OP,
    OP_NULL,
    PROD,
    REPLACE,
    SUM,
    Op,
)
from aiompi.runtime import from_thread, join, leave, run, stats, world
from aiompi.runtime.entry import Finalize, Init, Init_thread, Is_finalized, Is_initialized
from aiompi.serialization.pickling import PICKLE as pickle
from aiompi.serialization.pickling import Pickle

if TYPE_CHECKING:
    from aiompi.comm.generalized_request import Grequest, request_from
    from aiompi.comm.topology.cartesian import Compute_dims
    from aiompi.datatypes.raw_buffer import buffer, memory
    from aiompi.dynamic.names import Lookup_name, Publish_name, Unpublish_name
    from aiompi.dynamic.ports import Close_port, Open_port
    from aiompi.io import *  # noqa: F403
    from aiompi.pool import Pool, PoolWorker, QueueFullError
    from aiompi.rma import *  # noqa: F403
    from aiompi.runtime.checkpoint import checkpoint
    from aiompi.runtime.mpi_sessions import SESSION_NULL, Session
    from aiompi.testing.processes import run_ranks

Exception = MPIError
BottomType, InPlaceType, BufferAutomaticType = type(BOTTOM), type(IN_PLACE), type(BUFFER_AUTOMATIC)

SUCCESS = int(ErrorClass.SUCCESS)
ERR_BUFFER = int(ErrorClass.BUFFER)
ERR_COUNT = int(ErrorClass.COUNT)
ERR_TYPE = int(ErrorClass.TYPE)
ERR_TAG = int(ErrorClass.TAG)
ERR_COMM = int(ErrorClass.COMM)
ERR_RANK = int(ErrorClass.RANK)
ERR_REQUEST = int(ErrorClass.REQUEST)
ERR_ROOT = int(ErrorClass.ROOT)
ERR_GROUP = int(ErrorClass.GROUP)
ERR_OP = int(ErrorClass.OP)
ERR_TOPOLOGY = int(ErrorClass.TOPOLOGY)
ERR_DIMS = int(ErrorClass.DIMS)
ERR_ARG = int(ErrorClass.ARG)
ERR_UNKNOWN = int(ErrorClass.UNKNOWN)
ERR_TRUNCATE = int(ErrorClass.TRUNCATE)
ERR_OTHER = int(ErrorClass.OTHER)
ERR_INTERN = int(ErrorClass.INTERN)
ERR_PENDING = int(ErrorClass.PENDING)
ERR_IN_STATUS = int(ErrorClass.IN_STATUS)
ERR_ACCESS = int(ErrorClass.ACCESS)
ERR_AMODE = int(ErrorClass.AMODE)
ERR_ASSERT = int(ErrorClass.ASSERT)
ERR_BAD_FILE = int(ErrorClass.BAD_FILE)
ERR_BASE = int(ErrorClass.BASE)
ERR_CONVERSION = int(ErrorClass.CONVERSION)
ERR_DISP = int(ErrorClass.DISP)
ERR_DUP_DATAREP = int(ErrorClass.DUP_DATAREP)
ERR_FILE_EXISTS = int(ErrorClass.FILE_EXISTS)
ERR_FILE_IN_USE = int(ErrorClass.FILE_IN_USE)
ERR_FILE = int(ErrorClass.FILE)
ERR_INFO_KEY = int(ErrorClass.INFO_KEY)
ERR_INFO_NOKEY = int(ErrorClass.INFO_NOKEY)
ERR_INFO_VALUE = int(ErrorClass.INFO_VALUE)
ERR_INFO = int(ErrorClass.INFO)
ERR_IO = int(ErrorClass.IO)
ERR_KEYVAL = int(ErrorClass.KEYVAL)
ERR_LOCKTYPE = int(ErrorClass.LOCKTYPE)
ERR_NAME = int(ErrorClass.NAME)
ERR_NO_MEM = int(ErrorClass.NO_MEM)
ERR_NOT_SAME = int(ErrorClass.NOT_SAME)
ERR_NO_SPACE = int(ErrorClass.NO_SPACE)
ERR_NO_SUCH_FILE = int(ErrorClass.NO_SUCH_FILE)
ERR_PORT = int(ErrorClass.PORT)
ERR_QUOTA = int(ErrorClass.QUOTA)
ERR_READ_ONLY = int(ErrorClass.READ_ONLY)
ERR_RMA_ATTACH = int(ErrorClass.RMA_ATTACH)
ERR_RMA_CONFLICT = int(ErrorClass.RMA_CONFLICT)
ERR_RMA_RANGE = int(ErrorClass.RMA_RANGE)
ERR_RMA_SHARED = int(ErrorClass.RMA_SHARED)
ERR_RMA_SYNC = int(ErrorClass.RMA_SYNC)
ERR_SERVICE = int(ErrorClass.SERVICE)
ERR_SIZE = int(ErrorClass.SIZE)
ERR_SPAWN = int(ErrorClass.SPAWN)
ERR_UNSUPPORTED_DATAREP = int(ErrorClass.UNSUPPORTED_DATAREP)
ERR_UNSUPPORTED_OPERATION = int(ErrorClass.UNSUPPORTED_OPERATION)
ERR_WIN = int(ErrorClass.WIN)
ERR_RMA_FLAVOR = int(ErrorClass.RMA_FLAVOR)
ERR_PROC_ABORTED = int(ErrorClass.PROC_ABORTED)
ERR_VALUE_TOO_LARGE = int(ErrorClass.VALUE_TOO_LARGE)
ERR_SESSION = int(ErrorClass.SESSION)
ERR_ERRHANDLER = int(ErrorClass.ERRHANDLER)
ERR_REVOKED = int(ErrorClass.REVOKED)
ERR_PROC_FAILED = int(ErrorClass.PROC_FAILED)
ERR_PROC_FAILED_PENDING = int(ErrorClass.PROC_FAILED_PENDING)
ERR_LASTCODE = int(ErrorClass.LASTCODE)

_UNLOCKED = """
    CommQueries GridQueries CommSendrecv HandleMethods RequestFuture.done RequestFuture.cancelled
    CommProbes.Probe CommProbes.probe CommProbes.Mprobe CommProbes.mprobe
    Message.Recv Message.recv Message.Irecv Message.irecv
    Prequest.Start Prequest.Startall Prequest.Pready Prequest.Pready_range Prequest.Pready_list
    Request.Wait Request.Waitall Request.Waitany Request.Waitsome
    Request.wait Request.waitall Request.waitany Request.waitsome
""".split()  # noqa: SIM905
_UNLOCKED += [f"CommPointToPoint.{name}" for name in vars(_Calls) if name != "discard"]
make_entry_points(
    Cartcomm, Graphcomm, Distgraphcomm, Intercomm, Prequest, Message, unlocked=_UNLOCKED
)

if not TYPE_CHECKING:
    _NOT_PUBLIC = {"TYPE_CHECKING", "ErrorClass", "make_entry_points"}
    __all__ = sorted({*_LOADED_ALONE, *(name for name in dir() if name[0].isalpha())} - _NOT_PUBLIC)
