"""Finds the line of the user's program behind a call, for errors, logs and reports."""

import os
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from aiompi.leaf import frames

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
STDLIB = os.path.dirname(os.__file__) + os.sep
LIBRARY_FILES = (
    PACKAGE,
    "aiompi/",  # compiled modules have relative file names
    f"{STDLIB}asyncio{os.sep}",
    f"{STDLIB}contextlib.py",
)
BENCHMARK = f"{PACKAGE}bench{os.sep}"
Site = tuple[CodeType, int]
"""A code object and an instruction in it. The line is rarely needed, so it is found later."""

last_user_code: Any = None
last_instruction = -1
last_site: Any = None


def is_user_code(code: CodeType) -> bool:
    """False for the code of aiompi and of asyncio. The benchmark counts as a user's program."""
    return not code.co_filename.startswith(LIBRARY_FILES) or code.co_filename.startswith(BENCHMARK)


def innermost_user_site(frames: Iterable[FrameType]) -> Site | None:
    """The place of the first of ``frames`` that runs the user's code."""
    for frame in frames:
        if is_user_code(frame.f_code):
            return frame.f_code, frame.f_lasti
    return None


def stack_frames(frame: FrameType | None) -> list[FrameType]:
    """``frame`` and its callers, the innermost first."""
    found = []
    while frame is not None:
        found.append(frame)
        frame = frame.f_back
    return found


def coroutine_frames(coroutine: object) -> list[FrameType]:
    """The frames of a suspended coroutine and of those that it awaits, the innermost first."""
    found = []
    while frame := getattr(coroutine, "cr_frame", None):
        found.append(frame)
        coroutine = getattr(coroutine, "cr_await", None)
    return found[::-1]


def caller_site() -> Site:
    """The place of the innermost frame of the user's. This is called for each request."""
    global last_user_code, last_instruction, last_site
    frame = frames.current()
    code = frames.code_of(frame)
    if code is not last_user_code:
        while not is_user_code(code) and frame.f_back is not None:
            frame = frame.f_back
            code = frame.f_code
        last_user_code, last_site = code, None
    instruction = frames.instruction_of(frame)
    if last_site is None or last_instruction != instruction:
        last_instruction = instruction
        last_site = code, instruction  # a loop's requests share it, which saves allocations
    site: Site = last_site
    return site


def format_site(site: Site | None) -> str:
    """``file:line``."""
    if site is None:
        return "an unknown line"
    code, instruction = site
    lines = [line for start, end, line in code.co_lines() if start <= instruction < end and line]
    return f"{code.co_filename}:{lines[0] if lines else code.co_firstlineno}"
