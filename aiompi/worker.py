"""``python -m aiompi.worker``: a worker for the pools of `aiompi.Pool.listen`."""

import argparse
import asyncio
import logging
import sys
from collections.abc import Callable
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import uvloop

import aiompi as MPI


def functions_in(name: str) -> dict[str, Callable[..., Any]]:
    """The function ``module:name``, or the public functions of a module.

    Those are its ``__all__``; or else those that it defines, and not those that it has imported.
    """
    found = resolve_name(name)
    if not isinstance(found, ModuleType):
        return {name.replace(":", ".").rpartition(".")[2]: found}
    if hasattr(found, "__all__"):
        public = {each: getattr(found, each) for each in found.__all__}
    else:
        public = {
            each: value
            for each, value in vars(found).items()
            if each[0] != "_" and getattr(value, "__module__", None) == found.__name__
        }
    return {each: f for each, f in public.items() if callable(f) and not isinstance(f, type)}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m aiompi.worker",
        description="Run the calls of the pools that listen at these addresses. The secret is "
        "AIOMPI_SECRET. SIGTERM lets the running calls finish.",
    )
    add = parser.add_argument
    add("address", nargs="+", help="host:port, or a range of ports such as host:7000-7003")
    add("--concurrency", type=int, default=1, metavar="N", help="calls at once (default: 1)")
    add(
        "--functions",
        action="append",
        metavar="MODULE",
        help="run only this module's public functions, or module:function, and refuse pickle; "
        "it may be repeated",
    )
    add("--initializer", metavar="MODULE:FUNCTION", help="call this before connecting")
    levels = ["debug", "info", "warning", "error"]
    add("--log-level", choices=levels, default="info", help="of aiompi's log (default: info)")
    options = parser.parse_args()

    functions: dict[str, Callable[..., Any]] = {}
    initializer = options.initializer and resolve_name(options.initializer)
    for module in options.functions or ():
        if not (found := functions_in(module)):
            parser.error(f"{module} has no public function")
        for name, function in found.items():
            if functions.setdefault(name, function) is not function:
                parser.error(f"two functions have the name {name}")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("aiompi").setLevel(options.log_level.upper())
    serving = MPI.Pool.serve(
        options.address,
        concurrency=options.concurrency,
        functions=functions or None,
        initializer=initializer,
    )
    try:
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(serving)
    except MPI.MPIError as error:
        sys.exit(f"aiompi: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
