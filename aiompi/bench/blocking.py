"""Derives the blocking mpi4py form of aiompi source, so that each workload is written once.

The result has no coroutine left in it, and the peers pay nothing for sharing our source. Source
whose meaning would change on the way is refused.
"""

import ast
from pathlib import Path
from typing import NoReturn, TypeVar

Node = TypeVar("Node", bound=ast.AST)

UNAVAILABLE = ("aiompi", "asyncio")


class NotPortableError(Exception):
    """The source has no mechanical blocking form."""


class AwaitStripper(ast.NodeTransformer):
    """Removes ``async`` and ``await``, and imports mpi4py in place of aiompi."""

    def __init__(self, filename: str) -> None:
        self.filename = filename

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.FunctionDef:
        return self.recast(node, ast.FunctionDef)

    def visit_AsyncFor(self, node: ast.AsyncFor) -> ast.For:
        return self.recast(node, ast.For)

    def visit_AsyncWith(self, node: ast.AsyncWith) -> ast.With:
        return self.recast(node, ast.With)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.is_async = 0
        return self.generic_visit(node)

    def visit_Await(self, node: ast.Await) -> ast.AST:
        # `await request` would become a bare `request`: a peer that never waits, and looks fast.
        if not isinstance(node.value, ast.Call):
            self.refuse(node, "await only calls, such as request.Wait()")
        return self.generic_visit(node.value)

    def visit_Import(self, node: ast.Import) -> ast.stmt:
        if ast.unparse(node) == "import aiompi as MPI":
            return ast.ImportFrom("mpi4py", [ast.alias("MPI")], level=0)
        for alias in node.names:
            self.check_import(node, alias.name)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.stmt:
        if node.level == 0 and node.module:
            self.check_import(node, node.module)
        return node

    def recast(self, node: ast.AST, kind: type[Node]) -> Node:
        return ast.copy_location(kind(**dict(ast.iter_fields(self.generic_visit(node)))), node)

    def check_import(self, node: ast.stmt, module: str) -> None:
        if module.partition(".")[0] in UNAVAILABLE:
            self.refuse(node, "of aiompi and asyncio, only `import aiompi as MPI` can be ported")

    def refuse(self, node: ast.stmt | ast.expr, advice: str) -> NoReturn:
        raise NotPortableError(f"{self.filename}:{node.lineno}: `{ast.unparse(node)}`: {advice}")


def blocking_source(source: str, filename: str = "<source>") -> str:
    """The mpi4py program that `source` would be without ``await``."""
    return ast.unparse(AwaitStripper(filename).visit(ast.parse(source, filename))) + "\n"


def write_blocking_package(package: Path, destination: Path) -> None:
    """Write the blocking form of each module of `package` to the new directory `destination`."""
    destination.mkdir()
    for module in package.glob("*.py"):
        source = blocking_source(module.read_text("utf-8"), str(module))
        (destination / module.name).write_text(source, "utf-8")
