"""The caller's frame. Compiled code reads it through ``frames.pxd``, with no attribute look-up."""

import sys
from types import CodeType, FrameType


def current() -> FrameType:
    """The innermost Python frame. Compiled functions have none."""
    return sys._getframe(1)


def code_of(frame: FrameType) -> CodeType:
    return frame.f_code


def instruction_of(frame: FrameType) -> int:
    return frame.f_lasti
