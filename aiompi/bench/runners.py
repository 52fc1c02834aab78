"""The libraries being compared, and the command line that starts each one's ranks."""

import compileall
import json
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from aiompi.bench.blocking import blocking_source, write_blocking_package
from aiompi.bench.job import JobCommand, JobError
from aiompi.runtime import is_compiled

HERE = Path(__file__).parent

BARRIER_SCRIPT = """\
import numpy
import aiompi as MPI
await MPI.COMM_WORLD.Barrier()
"""

DESCRIBE_PEER = """\
import json, platform, mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(json.dumps([*MPI.get_vendor(), mpi4py.__version__, platform.python_version()]))
"""


@dataclass(frozen=True)
class Setup:
    """What a row needs of a job. Neighbouring rows with equal setups share their jobs."""

    transport: str
    ranks: int = 2
    cores: int | None = None
    """Fewer cores than ranks, for the rows about oversubscription."""


@dataclass(frozen=True)
class MpiexecOptions:
    """The options of one MPI's ``mpiexec``. It skips the transports that it has none for."""

    always: str
    dedicated: str
    oversubscribed: str
    transports: dict[str, str]
    yields_in_polls: bool = True
    """False if its probes and tests spin for a whole time slice on a core that others need."""


MPICH_ON_LIBFABRIC = (
    "-genv MPIR_CVAR_NOLOCAL 1 -genv MPIR_CVAR_CH4_NETMOD ofi -genv FI_PROVIDER tcp"
)
MPIS = {
    "MPICH": MpiexecOptions(
        always="-launcher fork -hosts 127.0.0.1 -iface lo"
        " -genv UCX_NET_DEVICES lo -genv FI_TCP_IFACE lo",
        dedicated="",
        oversubscribed="",
        transports={
            "shm": "",
            "tcp": MPICH_ON_LIBFABRIC,
            "ofi": MPICH_ON_LIBFABRIC,
        },
        yields_in_polls=False,
    ),
    "Open MPI": MpiexecOptions(
        always="--allow-run-as-root --oversubscribe --mca pml ob1 --mca osc ^ucx",
        # It detects oversubscription from the machine's cores, not from those it may use.
        # And --oversubscribe, needed where two CPUs are one core, turns off its usual binding.
        dedicated="--mca mpi_yield_when_idle 0 --map-by core --bind-to core:overload-allowed",
        oversubscribed="--mca mpi_yield_when_idle 1 --bind-to none",
        transports={
            "shm": "--mca btl self,sm",
            "tcp": "--mca btl self,tcp --mca btl_tcp_if_include lo",
        },
    ),
}


class Aiompi:
    """aiompi, in the driver's own Python."""

    name = "aiompi"
    awaits = True
    """False if it runs the blocking form of the workloads, as the peers do."""

    def __init__(self, scratch: Path, peers: Iterable[Path] = ()) -> None:
        """The "ofi" rows use the libfabric that MPICH's wheel holds, if that is among `peers`."""
        self.libfabric = [
            path for peer in peers for path in peer.absolute().glob("lib/mpich/libfabric.so.1")
        ]
        # pip did this for the peers. Under PYTHONDONTWRITEBYTECODE a checkout would have no
        # bytecode, and the launch and memory rows would measure Python's compiler.
        compileall.compile_dir(HERE.parent, quiet=2)
        self.scratch = scratch
        self.barrier_script = scratch / "barrier.py"
        self.barrier_script.write_text(BARRIER_SCRIPT, "utf-8")
        path = "compiled" if is_compiled() else "NOT COMPILED"
        self.description = f"aiompi {version('aiompi')}, {path}, Python {platform.python_version()}"

    def server(self, setup: Setup) -> JobCommand:
        """Ranks that take the driver's commands."""
        return self.launch(setup, "-m", "aiompi.bench.rank", setup.transport)

    def barrier(self, setup: Setup) -> JobCommand:
        """Ranks that import numpy, meet at a barrier and exit."""
        return self.launch(setup, str(self.barrier_script))

    def launch(self, setup: Setup, *program: str) -> JobCommand:
        command = [sys.executable, "-m", "aiompi.launch", "-n", str(setup.ranks), "--grace", "1"]
        # Shared memory is measured as users get it, with the other transports still allowed.
        if setup.transport != "shm":
            command += ["--transport", setup.transport]
        if setup.transport == "ofi" and self.libfabric:
            same = [f"AIOMPI_LIBFABRIC={self.libfabric[0]}", "AIOMPI_OFI_PROVIDER=tcp"]
            command = ["env", *same, *command]
        return JobCommand(self.name, [*command, *program], setup.ranks, cores=setup.cores)


class BlockingAiompi(Aiompi):
    """aiompi under ``--mpi4py``, with the very programs that the peers run."""

    awaits = False

    def __init__(self, scratch: Path, peers: Iterable[Path] = ()) -> None:
        super().__init__(scratch, peers)
        self.description += ", blocking"
        write_peer_programs(scratch / "blocking")

    def server(self, setup: Setup) -> JobCommand:
        return self.launch(setup, "--mpi4py", str(self.scratch / "blocking" / "peer_rank.py"))


def write_peer_programs(directory: Path) -> None:
    """Write what mpi4py's ranks run to a new `directory`."""
    directory.mkdir()
    write_blocking_package(HERE / "workloads", directory / "workloads")
    shutil.copy(HERE / "peer_rank.py", directory)
    (directory / "barrier.py").write_text(blocking_source(BARRIER_SCRIPT), "utf-8")


class Mpi4py:
    """mpi4py in the virtual environment `prefix`, which also holds the MPI it runs on."""

    def __init__(self, name: str, prefix: Path, scratch: Path) -> None:
        self.name = name
        self.python = str(prefix.absolute() / "bin" / "python")
        self.mpiexec = str(prefix.absolute() / "bin" / "mpiexec")
        self.description, self.mpi = self.identify()
        self.programs = scratch
        write_peer_programs(scratch)

    def identify(self) -> tuple[str, MpiexecOptions]:
        asked = subprocess.run([self.python, "-c", DESCRIBE_PEER], capture_output=True, text=True)
        if asked.returncode != 0:
            raise JobError(self.name, f"has no working mpi4py\n{asked.stderr.strip()}")
        vendor, release, mpi4py, python = json.loads(asked.stdout)
        if vendor not in MPIS:
            raise JobError(self.name, f"runs on {vendor}; {' or '.join(MPIS)} would do")
        library = f"{vendor} {'.'.join(map(str, release))}"
        return f"mpi4py {mpi4py} on {library}, Python {python}", MPIS[vendor]

    def supports(self, setup: Setup) -> bool:
        return setup.transport in self.mpi.transports

    def server(self, setup: Setup) -> JobCommand:
        """Ranks that take the driver's commands."""
        # Without `-m mpi4py`, a rank that raises waits for the others in MPI_Finalize.
        return self.launch(setup, "-m", "mpi4py", str(self.programs / "peer_rank.py"))

    def barrier(self, setup: Setup) -> JobCommand:
        """Ranks that import numpy, meet at a barrier and exit."""
        return self.launch(setup, str(self.programs / "barrier.py"))

    def launch(self, setup: Setup, *program: str) -> JobCommand:
        mpi = self.mpi
        room = mpi.oversubscribed if setup.cores else mpi.dedicated
        options = f"{mpi.always} {room} {mpi.transports[setup.transport]} -n {setup.ranks}"
        command = [self.mpiexec, *options.split(), self.python, *program]
        return JobCommand(self.name, command, setup.ranks, cores=setup.cores)


Runner = Aiompi | Mpi4py
