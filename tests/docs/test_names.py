"""Each of mpi4py's names is offered alike or listed as missing, and ours are documented."""

import inspect
import json
import re
import subprocess
from fnmatch import fnmatchcase

import pytest

import aiompi
from aiompi import darray, testing

from ..differential.harness import ORACLE
from . import surface
from .pages import PAGES


@pytest.fixture(scope="module")
def theirs():
    command = [ORACLE / "bin" / "python", surface.__file__]
    return json.loads(subprocess.check_output(command, timeout=60))


@pytest.fixture(scope="module")
def ours():
    """Without the methods that exist only to say that they are missing."""
    status = aiompi.Status()  # Uncompiled, only an instance has the fields.
    fields = {f"Status.{name}": getattr(status, name) for name in surface.public(status)}
    return {
        name: value
        for name, value in (fields | surface.surface(aiompi, aiompi.__all__)).items()
        if not (inspect.isroutine(value) and (value.__doc__ or "").startswith("Not offered"))
    }


def listed():
    """The entries in the first column of the porting page's table of missing names."""
    table = PAGES["porting.md"].partition("### Names\n")[2].partition("\n#")[0]
    cells = re.findall(r"^\|([^|]*)\|", table, re.MULTILINE)
    return re.findall("`(.*?)`", "".join(cells))


def covers(entry, name):
    """``.member`` stands for that member of any class, and a class for its members too."""
    owner, dot, member = name.partition(".")
    return entry == name or fnmatchcase(dot + member if entry.startswith(".") else owner, entry)


def test_each_name_of_mpi4py_is_offered_or_listed_as_missing(theirs, ours):
    assert {"Comm.Send", "Cartcomm.rank", "File.Open", "SUM"} <= theirs.keys()
    entries = listed()
    missing = theirs.keys() - ours.keys()
    assert not sorted(name for name in missing if not any(covers(e, name) for e in entries))


def test_what_is_listed_as_missing_is_in_mpi4py_and_not_offered(theirs, ours):
    for entry in listed():
        assert any(covers(entry, name) for name in theirs), f"mpi4py has no {entry}"
        assert not [name for name in ours if covers(entry, name)]


def test_a_call_that_mpi4py_accepts_binds_the_same_parameters_and_defaults(theirs, ours):
    differing = {}
    for name in theirs.keys() & ours.keys():
        assert inspect.isroutine(ours[name]) == (theirs[name] is not None), name
        if theirs[name] is None:
            continue
        own = surface.parameters(ours[name], aiompi)
        shared, added = own[: len(theirs[name])], own[len(theirs[name]) :]
        # What mpi4py requires may have a default here, and what is added must have one.
        relaxed = [
            [*mine[:2], their[2] and mine[2]]
            for mine, their in zip(shared, theirs[name], strict=False)
        ]
        if relaxed != theirs[name] or any(default is None for _, _, default in added):
            differing[name] = {"aiompi": own, "mpi4py": theirs[name]}
    assert not differing


def test_each_public_name_that_mpi4py_lacks_is_in_the_manual(theirs, ours):
    names = [*ours]
    for module in darray, testing:
        names += surface.surface(module, module.__all__)
    manual = "".join(text for page, text in PAGES.items() if page != "architecture.md")
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", manual))))
    words |= {name.rpartition(".")[2] for name in theirs}
    assert not sorted(name for name in names if name.rpartition(".")[2] not in words)


def test_dir_shows_only_what_is_public():
    assert surface.public(aiompi) == sorted([*aiompi.__all__, "darray", "testing"])
