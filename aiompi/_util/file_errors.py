"""The MPI error class of each error that a file system gives."""

import errno

from aiompi.errors import ErrorClass, MPIError

ERROR_CLASSES = {
    errno.ENOENT: ErrorClass.NO_SUCH_FILE,
    errno.EEXIST: ErrorClass.FILE_EXISTS,
    errno.ENOSPC: ErrorClass.NO_SPACE,
    errno.EDQUOT: ErrorClass.QUOTA,
    errno.EROFS: ErrorClass.READ_ONLY,
    errno.ENOMEM: ErrorClass.NO_MEM,
    **dict.fromkeys((errno.EACCES, errno.EPERM), ErrorClass.ACCESS),
    **dict.fromkeys((errno.EBUSY, errno.ETXTBSY), ErrorClass.FILE_IN_USE),
    **dict.fromkeys(
        (errno.ENAMETOOLONG, errno.ENOTDIR, errno.EISDIR, errno.ELOOP), ErrorClass.BAD_FILE
    ),
}


def file_error(call: str, error: Exception) -> MPIError:
    """``error`` as an `MPIError` of the right class, whose text begins with ``call``."""
    if isinstance(error, MPIError):
        error.args = (f"{call}: {error}",)
        return error
    if isinstance(error, OSError):
        made = MPIError(f"{call}: {error}", ERROR_CLASSES.get(error.errno or 0, ErrorClass.IO))
    else:
        no_memory = isinstance(error, MemoryError)
        made = MPIError(f"{call}: {error!r}", ErrorClass.NO_MEM if no_memory else ErrorClass.OTHER)
    made.__cause__ = error
    return made
