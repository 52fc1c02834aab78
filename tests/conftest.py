"""Refuses to test a stale or incomplete build, and shares the fixtures that several layers use."""

import functools
import gc
import os
import re
from pathlib import Path

import pytest

import aiompi
from aiompi.leaf import library

from .launch.conftest import launcher  # noqa: F401
from .transports.fabrics import pytest_generate_tests, pytest_runtest_makereport  # noqa: F401

PACKAGE = Path(aiompi.__file__).parent
CIMPORT = re.compile(r"^from aiompi\.([\w.]+) cimport (\w+)", re.MULTILINE)


@functools.cache
def cimports(pxd):
    names = CIMPORT.findall(pxd.read_text()) if pxd.exists() else []
    paths = [(PACKAGE / module.replace(".", "/"), name) for module, name in names]
    return [(path / name if path.is_dir() else path).with_suffix(".pxd") for path, name in paths]


@functools.cache
def changed_at(path):
    return path.stat().st_mtime if path.exists() else None


def declarations(pxd):
    """``pxd``, and every ``.pxd`` that it draws on."""
    found, left = {pxd}, [pxd]
    while left:
        new = set(cimports(left.pop())) - found
        found |= new
        left += new
    return found


def sources_of(pxd):
    leaf = pxd.with_suffix(".pyx")
    if not leaf.exists():
        return [pxd.with_suffix(".py"), *declarations(pxd)]
    text = leaf.read_text()
    headers = [header for header in pxd.parent.glob("*.h") if f'"{header.name}"' in text]
    return [leaf, *headers, *declarations(pxd)]


def build_problems():
    built = {so.with_name(so.name.partition(".")[0] + ".pxd"): so for so in PACKAGE.rglob("*.so")}
    if so := built.pop(PACKAGE / "leaf" / "_library.pxd", None):
        built |= {PACKAGE.parent / f"{name.replace('.', '/')}.pxd": so for name in library.MODULES}
    built.pop(PACKAGE / "leaf" / "_cython_support.pxd", None)
    for pxd, so in built.items():
        for source in sources_of(pxd):
            if changed_at(source) is None:
                yield f"{so} was built from {source}, which is gone"
            elif changed_at(source) > changed_at(so):
                yield f"{so} is older than {source}"
    if level := os.environ.get("BUILD_AIOMPI"):
        leaf = {pyx.with_suffix(".pxd") for pyx in PACKAGE.rglob("*.pyx")}
        declared = leaf | {pxd for pxd in PACKAGE.rglob("*.pxd") if pxd.parent.name != "leaf"}
        leaf.discard(PACKAGE / "leaf" / "encoding.pxd")  # see INLINE in setup.py
        for pxd in {"all": declared, "leaf": leaf, "none": set()}[level] ^ set(built):
            state = "compiled" if pxd in built else "not compiled"
            yield f"BUILD_AIOMPI is {level}, but {pxd.with_suffix('')} is {state}"


def pytest_collection_finish():
    gc.freeze()  # Or each collection during a simulation looks through thousands of tests.


def pytest_configure():
    if problems := list(build_problems()):
        raise pytest.UsageError("\n".join([*problems, "`make test` rebuilds what is stale"]))
