"""``python -m aiompi.launch``: check the command line and the settings, then run the job."""

import os
import sys

from aiompi.bootstrap.ending import flush_output
from aiompi.errors import ArgumentValueError
from aiompi.launch.options import HelpWanted, parse, usage
from aiompi.launch.supervisor import Supervisor


def main(arguments: list[str]) -> int:
    """Run the job that ``arguments`` describe, and return its exit status."""
    try:
        options = parse(arguments, os.environ)
    except HelpWanted:
        print(usage())
        return 0
    except ArgumentValueError as error:
        print(f"aiompi: {error}", file=sys.stderr)
        return 2
    return Supervisor(options).run()


if __name__ == "__main__":
    status = main(sys.argv[1:])
    flush_output()
    # Nothing is left to clean up, and the user would wait for the interpreter's own teardown.
    os._exit(status)
