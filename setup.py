"""Builds the C leaf and compiles the per-message modules: every module that has a ``.pxd``.

``BUILD_AIOMPI`` says how much: ``all`` (and fail if that can't be done), ``leaf`` or ``none``.
Unset, it is everything if there is a C compiler, and nothing if there is not.
"""

import os
import tempfile
from pathlib import Path

import numpy
from Cython.Build import cythonize
from Cython.Compiler.Options import get_directive_defaults
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

LEVEL = os.environ.get("BUILD_AIOMPI", "")
if LEVEL not in ("", "all", "leaf", "none"):
    raise SystemExit(f"BUILD_AIOMPI={LEVEL!r}: expected all, leaf or none")
DIRECTIVES = {
    "language_level": 3,
    "annotation_typing": False,  # annotations are for mypy; the .pxd holds the C types
    "infer_types": True,
    "auto_pickle": False,
    "binding": False,  # a module with public methods turns it on, for `inspect` and `help`
}
# Their objects are made for each message and form no cycle, so the collector need not track them.
# Neither a .py nor a .pxd can say so.
ACYCLIC = {Path("aiompi/datatypes/buffers.py")}
FLAGS = ["-g0", "-fno-plt", "-Wno-array-bounds", "-Wno-unused"]


def sources() -> list[Path]:
    leaf = sorted(Path("aiompi").rglob("*.pyx"))
    declared = sorted(Path("aiompi").rglob("*.pxd"))
    python = [pxd.with_suffix(".py") for pxd in declared if pxd.parent.name != "leaf"]
    return {"none": [], "leaf": leaf}.get(LEVEL, leaf + python)


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=["aiompi/leaf", numpy.get_include()],
        depends=[str(header) for header in Path("aiompi/leaf").glob("*.h")],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
            ("CYTHON_WITHOUT_ASSERTIONS", None),  # they are for mypy, and the uncompiled tests
        ],
        extra_compile_args=[*FLAGS, *os.environ.get("CFLAGS", "-O2").split()],
    )


def translated(files: list[Path], no_gc: bool) -> list[Extension]:
    get_directive_defaults()["no_gc"] = False  # only one that has a default can be set for a module
    return cythonize(
        [extension(source) for source in files],
        build_dir="build/c",
        compiler_directives={**DIRECTIVES, "no_gc": no_gc},
        nthreads=os.cpu_count() or 1,
    )


class BuildIfPossible(build_ext):
    """All or nothing: compiled modules call each other directly, so a part of them is no use."""

    def build_extensions(self) -> None:
        if LEVEL or self.has_compiler():
            self.parallel = os.cpu_count()
            super().build_extensions()
        else:
            self.warn("no working C compiler: aiompi will run uncompiled, over TCP")
            self.extensions.clear()

    def has_compiler(self) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.c")
            probe.write_text("#include <Python.h>\n#include <stdatomic.h>\n")
            try:
                self.compiler.compile([str(probe)], output_dir=folder)
            except (CCompilerError, ExecError):
                return False
        return True


if __name__ == "__main__":
    usual = translated([source for source in sources() if source not in ACYCLIC], no_gc=False)
    acyclic = translated([source for source in sources() if source in ACYCLIC], no_gc=True)
    setup(ext_modules=usual + acyclic, cmdclass={"build_ext": BuildIfPossible})
