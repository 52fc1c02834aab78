"""Every public name. ``aiompi`` itself loads this module when the first of them is used."""

# Whatever is imported here is exported, so that each name is listed once.
# mypy: implicit-reexport
# ruff: noqa: F401

from typing import TYPE_CHECKING

from aiompi.comm.attributes import (
    APPNUM,
    IO,
    KEYVAL_INVALID,
    LASTUSEDCODE,
    MAX_OBJECT_NAME,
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
    Wtime,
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
    Remove_error_class,
    Remove_error_code,
    Remove_error_string,
)
from aiompi.comm.graphs import DIST_GRAPH, GRAPH, UNWEIGHTED, WEIGHTS_EMPTY
from aiompi.comm.grids import CART, Compute_dims
from aiompi.comm.groups import CONGRUENT, GROUP_EMPTY, GROUP_NULL, IDENT, SIMILAR, UNEQUAL, Group
from aiompi.comm.info import INFO_ENV, INFO_NULL, MAX_INFO_KEY, MAX_INFO_VAL, Info
from aiompi.comm.persistent import Prequest
from aiompi.comm.probes import MESSAGE_NO_PROC, MESSAGE_NULL, Message
from aiompi.comm.receives import Received
from aiompi.comm.splitting import (
    COMM_TYPE_HW_GUIDED,
    COMM_TYPE_HW_UNGUIDED,
    COMM_TYPE_RESOURCE_GUIDED,
    COMM_TYPE_SHARED,
)
from aiompi.core.constants import ANY_SOURCE, ANY_TAG, PROC_NULL, ROOT, UNDEFINED
from aiompi.core.requests import REQUEST_NULL, Request
from aiompi.core.status import Status
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.ops import BAND, BOR, BXOR, LAND, LOR, LXOR, MAX, MIN, OP_NULL, PROD, SUM, Op
from aiompi.datatypes.predefined import (
    AINT,
    BOOL,
    BYTE,
    C_BOOL,
    C_COMPLEX,
    C_DOUBLE_COMPLEX,
    C_FLOAT_COMPLEX,
    C_LONG_DOUBLE_COMPLEX,
    CHAR,
    COMPLEX,
    COUNT,
    DATATYPE_NULL,
    DOUBLE,
    DOUBLE_COMPLEX,
    DOUBLE_PRECISION,
    FLOAT,
    FLOAT16_T,
    INT,
    INT8_T,
    INT16_T,
    INT32_T,
    INT64_T,
    INTEGER,
    LONG,
    LONG_DOUBLE,
    LONG_LONG,
    OFFSET,
    PACKED,
    REAL,
    SHORT,
    SIGNED_CHAR,
    SIGNED_INT,
    SIGNED_LONG,
    SIGNED_LONG_LONG,
    SIGNED_SHORT,
    SINT8_T,
    SINT16_T,
    SINT32_T,
    SINT64_T,
    UINT8_T,
    UINT16_T,
    UINT32_T,
    UINT64_T,
    UNSIGNED,
    UNSIGNED_CHAR,
    UNSIGNED_INT,
    UNSIGNED_LONG,
    UNSIGNED_LONG_LONG,
    UNSIGNED_SHORT,
    WCHAR,
)
from aiompi.datatypes.specs import IN_PLACE
from aiompi.error_codes import (
    ERR_ACCESS,
    ERR_AMODE,
    ERR_ARG,
    ERR_ASSERT,
    ERR_BAD_FILE,
    ERR_BASE,
    ERR_BUFFER,
    ERR_COMM,
    ERR_CONVERSION,
    ERR_COUNT,
    ERR_DIMS,
    ERR_DISP,
    ERR_DUP_DATAREP,
    ERR_ERRHANDLER,
    ERR_FILE,
    ERR_FILE_EXISTS,
    ERR_FILE_IN_USE,
    ERR_GROUP,
    ERR_IN_STATUS,
    ERR_INFO,
    ERR_INFO_KEY,
    ERR_INFO_NOKEY,
    ERR_INFO_VALUE,
    ERR_INTERN,
    ERR_IO,
    ERR_KEYVAL,
    ERR_LASTCODE,
    ERR_LOCKTYPE,
    ERR_NAME,
    ERR_NO_MEM,
    ERR_NO_SPACE,
    ERR_NO_SUCH_FILE,
    ERR_NOT_SAME,
    ERR_OP,
    ERR_OTHER,
    ERR_PENDING,
    ERR_PORT,
    ERR_PROC_ABORTED,
    ERR_PROC_FAILED,
    ERR_PROC_FAILED_PENDING,
    ERR_QUOTA,
    ERR_RANK,
    ERR_READ_ONLY,
    ERR_REQUEST,
    ERR_REVOKED,
    ERR_RMA_ATTACH,
    ERR_RMA_CONFLICT,
    ERR_RMA_FLAVOR,
    ERR_RMA_RANGE,
    ERR_RMA_SHARED,
    ERR_RMA_SYNC,
    ERR_ROOT,
    ERR_SERVICE,
    ERR_SESSION,
    ERR_SIZE,
    ERR_SPAWN,
    ERR_TAG,
    ERR_TOPOLOGY,
    ERR_TRUNCATE,
    ERR_TYPE,
    ERR_UNKNOWN,
    ERR_UNSUPPORTED_DATAREP,
    ERR_UNSUPPORTED_OPERATION,
    ERR_VALUE_TOO_LARGE,
    ERR_WIN,
    SUCCESS,
)
from aiompi.errors import (
    DeadlockError,
    Get_error_class,
    Get_error_string,
    MismatchError,
    MPIError,
    PeerLeftError,
    ProcFailedError,
    RevokedError,
    TruncateError,
)
from aiompi.runtime import from_thread, join, leave, run, stats, world
from aiompi.runtime.lifecycle import Finalize, Init, Init_thread, Is_finalized, Is_initialized

if TYPE_CHECKING:
    from aiompi.testing.processes import run_ranks

Exception = MPIError

if not TYPE_CHECKING:
    __all__ = sorted(
        {"run_ranks", *(name for name in dir() if not name.startswith("_"))} - {"TYPE_CHECKING"}
    )
