"""Where in the user's program an operation was started, for logs and reports."""

import os
from types import CodeType
from typing import Any

from aiompi.leaf import frames

PACKAGE = os.path.dirname(os.path.dirname(__file__))
LAYERS = (
    *("bootstrap", "core", "collectives", "comm", "rma", "darray"),
    *("launch/unawaited", "runtime", "testing"),
)
INTERNAL = tuple(os.path.join(PACKAGE, layer) for layer in LAYERS)
Site = tuple[CodeType, int]
"""A code object and an instruction in it. The line is rarely needed, so it is found later."""

last_user_code: Any = None
last_instruction = -1
last_site: Any = None


def caller_site() -> Site:
    """The innermost frame that is not aiompi's."""
    global last_user_code, last_instruction, last_site
    frame = frames.current()
    code = frames.code_of(frame)
    if code is not last_user_code:
        while code.co_filename.startswith(INTERNAL) and frame.f_back is not None:
            frame = frame.f_back
            code = frame.f_code
        last_user_code, last_site = code, None
    instruction = frames.instruction_of(frame)
    if last_site is None or last_instruction != instruction:
        last_instruction = instruction
        last_site = code, instruction  # a loop's requests share it, which spares the collector
    site: Site = last_site
    return site


def format_site(site: Site | None) -> str:
    """``file:line``."""
    if site is None:
        return "an unknown line"
    code, instruction = site
    lines = [line for start, end, line in code.co_lines() if start <= instruction < end and line]
    return f"{code.co_filename}:{lines[0] if lines else code.co_firstlineno}"
