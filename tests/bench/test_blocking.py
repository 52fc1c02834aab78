"""The peers run the same source as aiompi, with nothing of asyncio left in it."""

import ast
from pathlib import Path
from textwrap import dedent

import pytest

from aiompi.bench import workloads
from aiompi.bench.blocking import NotPortableError, blocking_source, write_blocking_package


def test_every_async_construct_becomes_its_blocking_twin() -> None:
    source = """
        import aiompi as MPI
        import numpy as np
        from .payload import ramp

        class Workload:
            @decorated
            async def run(self, comm: MPI.Intracomm, *, rounds: int = 1) -> None:
                async with lock as held:
                    async for item in items:
                        await comm.send(await comm.recv(source=0) + 1, 0)
                    else:
                        return [await comm.Isend(each, 1) async for each in held]
    """
    expected = source.replace("async ", "").replace("await ", "")
    expected = expected.replace("import aiompi as MPI", "from mpi4py import MPI")
    assert blocking_source(dedent(source)).strip() == ast.unparse(ast.parse(dedent(expected)))


def test_a_script_may_await_at_its_top_level() -> None:
    assert blocking_source("await comm.Barrier()") == "comm.Barrier()\n"


def test_strings_and_names_are_left_alone() -> None:
    source = "awaited = 'await async def'\n"
    assert blocking_source(source) == source


@pytest.mark.parametrize(
    "line",
    [
        "await request",
        "await (await comm.isend(1, 0))",
        "import asyncio",
        "from asyncio import gather",
        "import aiompi",
        "import numpy, aiompi as MPI",
        "from aiompi.bench import rows",
    ],
)
def test_source_that_would_change_its_meaning_is_refused(line: str) -> None:
    with pytest.raises(NotPortableError, match=r"^workload\.py:2: "):
        blocking_source(f"pass\n{line}", "workload.py")


def test_the_real_workloads_all_have_a_blocking_form(tmp_path: Path) -> None:
    package = Path(workloads.__file__).parent
    write_blocking_package(package, tmp_path / "workloads")
    for module in package.glob("*.py"):
        source = (tmp_path / "workloads" / module.name).read_text()
        compile(source, module.name, "exec")
        kinds = {type(node) for node in ast.walk(ast.parse(source))}
        assert not kinds & {ast.Await, ast.AsyncFunctionDef, ast.AsyncFor, ast.AsyncWith}
