"""Prints the public names of the module ``sys.argv[1]`` as JSON, with bases and parameters."""

import importlib
import inspect
import json
import sys

MPI = importlib.import_module(sys.argv[1])
FIELDS = "source", "tag", "error", "count", "cancelled"
"""Of `Status`. Uncompiled, only its instances have them."""


def described(value):
    if isinstance(value, type):
        bases = {base.__name__ for base in value.__mro__ if hasattr(base, "py2f")}
        return sorted(bases & {*dir(MPI)})
    if not inspect.isroutine(value):
        return []
    return list(inspect.signature(value).parameters)


found = {name: getattr(MPI, name) for name in dir(MPI) if name[0] != "_"}
for name, cls in list(found.items()):
    if isinstance(cls, type) and name != "BottomType":
        members = {*dir(cls)} - {*dir(RuntimeError), *FIELDS}
        found |= {f"{name}.{each}": getattr(cls, each) for each in members if each[0] != "_"}
print(json.dumps({name: described(each) for name, each in found.items()}))
