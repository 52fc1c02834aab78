"""Dynamic processes: spawning a job, and connecting jobs through ports and published names.

These functions are the `aiompi.comm.jobs.DynamicProcessCalls`.
"""

from aiompi.dynamic.connect import comm_connect
from aiompi.dynamic.disconnect import comm_disconnect
from aiompi.dynamic.join import comm_join
from aiompi.dynamic.remote_processes import export_credentials, import_credentials
from aiompi.dynamic.spawn import comm_spawn

__all__ = [
    "comm_connect",
    "comm_disconnect",
    "comm_join",
    "comm_spawn",
    "export_credentials",
    "import_credentials",
]
