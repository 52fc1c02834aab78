"""``examples/notebook.ipynb`` on a real ipykernel, over Unix sockets."""

import ast
import os
import select
import signal
from contextlib import ExitStack
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import KernelManager

from aiompi._util import syscalls

EXAMPLE = Path(__file__).parents[2] / "examples" / "notebook.ipynb"
LIMIT = 60
CELLS = [cell.source for cell in nbformat.read(EXAMPLE, 4).cells if cell.cell_type == "code"]


class Notebook:
    def __init__(self, kernel, cleanup):
        self.kernel, self.cleanup = kernel, cleanup
        # One for all restarts: a kernel ignores a second client with the same identity.
        self.client = kernel.client()
        self.client.start_channels()
        cleanup.callback(self.client.stop_channels)

    def run(self, source):
        values = []

        def on_output(message):
            if message["msg_type"] == "execute_result":
                values.append(ast.literal_eval(message["content"]["data"]["text/plain"]))

        reply = self.client.execute_interactive(source, timeout=LIMIT, output_hook=on_output)
        assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
        return values[0] if values else None

    def start_workers(self):
        """Handles on the workers and their launcher, which become readable as each ends."""
        self.client.wait_for_ready(LIMIT)
        pids = {*self.run(CELLS[0]), *self.run("await pool.run_all(os.getppid)")}
        handles = [syscalls.pidfd_open(pid) for pid in pids]
        for handle in handles:
            self.cleanup.callback(os.close, handle)
        assert len(handles) == 3
        assert not select.select(handles, [], [], 0)[0]
        return handles


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    kernel = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    kernel.start_kernel(cwd=tmp_path)
    with ExitStack() as cleanup:
        cleanup.callback(kernel.shutdown_kernel, now=True)
        yield Notebook(kernel, cleanup)


def all_end(handles):
    return all(select.select([handle], [], [], LIMIT)[0] for handle in handles)


def test_the_notebook_runs_and_no_restart_leaves_a_process(notebook):
    workers = notebook.start_workers()
    assert [notebook.run(cell) for cell in CELLS[1:]] == [3.1, [3, 3]]
    notebook.kernel.interrupt_kernel()
    assert notebook.run("await pool.run_all(total)") == [3, 3]
    notebook.kernel.restart_kernel()
    assert all_end(workers)

    workers = notebook.start_workers()
    notebook.run(
        "import asyncio, time\n"
        "async def block(): time.sleep(600)\n"
        "blocked = asyncio.create_task(pool.submit(block))\n"
        "await pool.submit(abs, 1)"
    )
    # Only the kernel, as when it crashes: a restart would signal its whole process group.
    os.kill(notebook.run("os.getpid()"), signal.SIGKILL)
    assert all_end(workers)
