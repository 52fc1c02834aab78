"""One-sided communication (RMA). It is loaded on first use.

`Win` (win.py) gets its operations from operations.py and its synchronisation from epochs.py. Each
call goes to its target's queue in origin.py. That reaches a rank on this host through direct.py,
and sends other ranks requests, which target.py serves. protocol.py has the formats.
"""

from aiompi._util.introspection import make_entry_points
from aiompi.rma.epochs import (
    LOCK_EXCLUSIVE,
    LOCK_SHARED,
    MODE_NOCHECK,
    MODE_NOPRECEDE,
    MODE_NOPUT,
    MODE_NOSTORE,
    MODE_NOSUCCEED,
)
from aiompi.rma.state import (
    WIN_BASE,
    WIN_CREATE_FLAVOR,
    WIN_DISP_UNIT,
    WIN_FLAVOR,
    WIN_FLAVOR_ALLOCATE,
    WIN_FLAVOR_CREATE,
    WIN_FLAVOR_DYNAMIC,
    WIN_FLAVOR_SHARED,
    WIN_MODEL,
    WIN_SEPARATE,
    WIN_SIZE,
    WIN_UNIFIED,
)
from aiompi.rma.win import WIN_NULL, Win

__all__ = [
    "LOCK_EXCLUSIVE",
    "LOCK_SHARED",
    "MODE_NOCHECK",
    "MODE_NOPRECEDE",
    "MODE_NOPUT",
    "MODE_NOSTORE",
    "MODE_NOSUCCEED",
    "WIN_BASE",
    "WIN_CREATE_FLAVOR",
    "WIN_DISP_UNIT",
    "WIN_FLAVOR",
    "WIN_FLAVOR_ALLOCATE",
    "WIN_FLAVOR_CREATE",
    "WIN_FLAVOR_DYNAMIC",
    "WIN_FLAVOR_SHARED",
    "WIN_MODEL",
    "WIN_NULL",
    "WIN_SEPARATE",
    "WIN_SIZE",
    "WIN_UNIFIED",
    "Win",
]

_EPOCH_CALLS = "Post", "Start", "Complete", "Lock", "Unlock", "Lock_all", "Unlock_all"
make_entry_points(Win, unlocked=["WinOperations", *(f"WinEpochs.{name}" for name in _EPOCH_CALLS)])
