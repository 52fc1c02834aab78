"""The public names of an MPI module, with their parameters. As a script, it prints mpi4py's."""

import inspect
import json


def public(holder):
    return [name for name in dir(holder) if not name.startswith("_")]


def surface(module, names):
    """Each of `names`, and each ``Class.member``, with what it stands for."""
    found = {name: getattr(module, name) for name in names}
    classes = {name: value for name, value in found.items() if isinstance(value, type)}
    return found | {
        f"{name}.{member}": getattr(value, member)
        for name, value in classes.items()
        for member in public(value)
        if not hasattr(int if issubclass(value, int) else BaseException, member)
    }


def parameters(function, module):
    """Each parameter's name, kind and default, which is a handle's name if it is a handle."""

    def spelled(default):
        if default is inspect.Parameter.empty:
            return None
        if default is None or isinstance(default, int | str):
            return repr(default)
        return next((n for n in public(module) if getattr(module, n) is default), repr(default))

    return [
        [each.name, each.kind.name, spelled(each.default)]
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


if __name__ == "__main__":
    from mpi4py import MPI

    described = {
        name: parameters(value, MPI) if inspect.isroutine(value) else None
        for name, value in surface(MPI, public(MPI)).items()
    }
    print(json.dumps(described))
