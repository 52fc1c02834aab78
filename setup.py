"""Builds the C leaf and compiles the per-message modules: every module that has a ``.pxd``.

``BUILD_AIOMPI`` says how much: ``all`` (and fail if that can't be done), ``leaf`` or ``none``.
Unset, it is everything if there is a C compiler, and nothing if there is not.
"""

import contextlib
import gc
import os
import runpy
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from Cython.Build import cythonize
from Cython.Compiler.Options import get_directive_defaults
from setuptools import Distribution, Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError
from setuptools.modified import newer_group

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
ACYCLIC = {
    Path(f"aiompi/{module}.py")
    for module in ("datatypes/buffers", "datatypes/dataloop", "collectives/axes")
}
# Only compiled modules can call their inline methods. The others use the Python version.
INLINE = {Path("aiompi/leaf/encoding.pyx")}
# Cython's support code is built once, into this module. A copy in each of the others would cost
# every rank half a megabyte.
SUPPORT = Path("aiompi/leaf/_cython_support.c")
# Says which modules are linked into one library.
LIBRARY_SOURCE = "aiompi/leaf/library.py"
LIBRARY = runpy.run_path(LIBRARY_SOURCE)
FLAGS = ["-g0", "-fno-plt", "-Wno-array-bounds", "-Wno-unused"]
# Each module's symbols, unwind tables and padding would cost every rank 10 KiB.
FLAGS += ["-fvisibility=hidden", "-fno-asynchronous-unwind-tables"]
LINK_FLAGS = ["-Wl,-z,noseparate-code"] if sys.platform == "linux" else []
# Linux maps code 64 KiB at a time. In the order of their names, the functions that run at import
# are apart from each package's own, so a rank maps only the packages that it calls.
SORTED_FLAGS = ["-ffunction-sections"]
LIBRARY_LINK_FLAGS = [*LINK_FLAGS, "-Wl,--sort-section=name"] if sys.platform == "linux" else []
# These commands compile nothing, so they need not wait for Cython.
METADATA_COMMANDS = {"sdist", "egg_info", "dist_info"}

# Cython's worker processes need these two settings. From Python 3.14 on they import this file.
get_directive_defaults()["no_gc"] = False  # only one that has a default can be set for a module
gc.set_threshold(200_000)  # with the default, the collector takes a third of Cython's time


def sources() -> list[Path]:
    leaf = sorted(Path("aiompi").rglob("*.pyx"))
    declared = sorted(Path("aiompi").rglob("*.pxd"))
    python = [pxd.with_suffix(".py") for pxd in declared if pxd.parent.name != "leaf"]
    alone = [source for source in leaf if source not in INLINE]
    return {"none": [], "leaf": [SUPPORT, *alone]}.get(LEVEL, [SUPPORT, *leaf, *python])


def module_name(source: Path) -> str:
    return ".".join(source.with_suffix("").parts)


def extension(source: Path) -> Extension:
    return Extension(
        module_name(source),
        [str(source)],
        include_dirs=["aiompi/leaf", numpy.get_include()],
        define_macros=[
            ("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION"),
            ("CYTHON_WITHOUT_ASSERTIONS", None),  # they are for mypy, and the uncompiled tests
        ],
        extra_compile_args=[*FLAGS, *os.environ.get("CFLAGS", "-O2").split()],
        extra_link_args=LINK_FLAGS,
    )


def translated(files: list[Path], no_gc: bool) -> list[Extension]:
    # Cython does not see that `from aiompi.leaf cimport lock` depends on lock.pxd.
    declarations = [str(pxd) for pxd in Path("aiompi/leaf").glob("*.pxd")]
    for source in files:
        if newer_group(declarations, output := Path("build/c", source.with_suffix(".c"))):
            output.unlink(missing_ok=True)
    return cythonize(
        [extension(source) for source in files],
        build_dir="build/c",
        compiler_directives={**DIRECTIVES, "no_gc": no_gc},
        shared_utility_qualified_name=module_name(SUPPORT),
        shared_utility_features_disabled=["AutoPickle", "MemoryView"],
        nthreads=os.cpu_count() or 1,
    )


class Library(Extension):
    """One shared library that holds several modules."""

    def __init__(self, members: list[Extension]) -> None:
        super().__init__("aiompi.leaf._library", [], depends=[LIBRARY_SOURCE])
        self.members = members


def linked(modules: list[Extension]) -> list[Extension]:
    """``modules``, with those that every rank loads in a `Library`."""
    others = {module.name: module for module in modules}
    # The second kind comes last and is not sorted by function, so that its pages stay unmapped.
    members = [others.pop(name) for name in sorted(LIBRARY["AT_START"])]
    for member in members:
        member.extra_compile_args += SORTED_FLAGS
    members += [others.pop(name) for name in sorted(LIBRARY["ON_FIRST_USE"])]
    return [Library(members), *others.values()]


class Build(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if not isinstance(extension, Library):
            super().build_extension(extension)
            return
        with ThreadPoolExecutor(self.parallel) as threads:
            objects = list(threads.map(self.compile_member, extension.members))
        path = self.get_ext_fullpath(extension.name)
        if newer_group([*objects, *extension.depends], path):
            self.compiler.link_shared_object(objects, path, extra_postargs=LIBRARY_LINK_FLAGS)

    def compile_member(self, module: Extension) -> str:
        folder = os.path.join(self.build_temp, "members")
        (path,) = self.compiler.object_filenames(module.sources, output_dir=folder)
        if self.force or newer_group([*module.sources, *module.depends], path):
            usual, entry = module.name.rpartition(".")[2], LIBRARY["entry_name"](module.name)
            self.compiler.compile(
                module.sources,
                folder,
                macros=[*module.define_macros, (f"PyInit_{usual}", f"PyInit_{entry}")],
                include_dirs=module.include_dirs,
                extra_postargs=module.extra_compile_args,
            )
        return path


def has_compiler() -> bool:
    build = build_ext(Distribution({"ext_modules": [Extension("probe", ["probe.c"])]}))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("probe.c").write_text("#include <Python.h>\n#include <stdatomic.h>\n")
        build.ensure_finalized()
        try:
            build.run()
        except (CCompilerError, ExecError):
            return False
    return True


if __name__ == "__main__" and METADATA_COMMANDS.intersection(sys.argv):
    setup()
elif __name__ == "__main__":
    # All or nothing: compiled modules call each other directly, so a part of them is no use.
    files = sources() if LEVEL or has_compiler() else []
    if not (files or LEVEL):
        print("no working C compiler: aiompi will run uncompiled, over TCP", file=sys.stderr)
    usual = translated([source for source in files if source not in ACYCLIC], no_gc=False)
    acyclic = translated([source for source in files if source in ACYCLIC], no_gc=True)
    setup(
        ext_modules=linked(usual + acyclic) if files and LEVEL != "leaf" else usual + acyclic,
        cmdclass={"build_ext": Build},
        options={"build_ext": {"parallel": os.cpu_count()}},
    )
