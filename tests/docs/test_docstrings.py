"""The docstrings are the API reference, so each public call has one that covers its use."""

import inspect
import re

import pytest

import aiompi
from aiompi import darray, testing

from .surface import surface

EVERYTHING = {
    name: value
    for module in (aiompi, darray, testing)
    for name, value in surface(module, module.__all__).items()
}


def is_ours(value):
    """False for what a class inherits from the standard library, and for constants."""
    function = value.fget if isinstance(value, property) else value
    is_call = inspect.isroutine(function) or inspect.isclass(function)
    return is_call and (getattr(function, "__module__", None) or "").startswith("aiompi")


DOCUMENTED = {name: value for name, value in EVERYTHING.items() if is_ours(value)}
CALLS = {
    name: value
    for name, value in DOCUMENTED.items()
    if inspect.isroutine(value) and not (value.__doc__ or "").startswith("Not offered")
}


def described(name, calls_followed=2):
    """The names under ``Args:`` or in backticks in a docstring, and in those of calls it names."""
    text = CALLS[name].__doc__ or ""
    quoted = set(re.findall(r"\w+(?:\.\w+)?", " ".join(re.findall(r"`+([^`]+)`+", text))))
    found = quoted | set(re.findall(r"^ +\**(\w+): ", text, re.MULTILINE))
    if calls_followed:
        owner = name.rpartition(".")[0]
        for other in CALLS.keys() & {*quoted, *(f"{owner}.{each}" for each in quoted)}:
            found |= described(other, calls_followed - 1)
    return found


def is_awaited(function):
    returned = str(inspect.signature(function).return_annotation)
    marked = hasattr(function, "_is_coroutine")  # before Python 3.12
    return inspect.iscoroutinefunction(function) or marked or "Coroutine" in returned


def once_each(gaps):
    """One line for each gap, though several classes may inherit the call that has it."""
    named = {getattr(DOCUMENTED[name], "__qualname__", name): gap for name, gap in gaps.items()}
    return "\n".join(f"{name}: {gap}" for name, gap in sorted(named.items()))


@pytest.mark.parametrize("name", ["Comm.Allreduce", "Comm.isend", "Win.Put", "DistArray.gather"])
def test_awaited_calls_are_recognised(name):
    assert is_awaited(CALLS[name])


def test_each_public_class_call_and_property_has_a_docstring():
    gaps = {name: "no docstring" for name, value in DOCUMENTED.items() if not value.__doc__}
    assert not gaps, once_each(gaps)


def test_each_parameter_is_described_by_the_call_or_by_one_that_it_names():
    gaps = {}
    for name, function in CALLS.items():
        if missing := inspect.signature(function).parameters.keys() - {"self", *described(name)}:
            gaps[name] = f"nothing on {', '.join(sorted(missing))}"
    assert not gaps, once_each(gaps)


def test_each_awaited_call_says_what_cancelling_it_does():
    gaps = {
        name: 'no paragraph "If cancelled, ..."'
        for name, function in CALLS.items()
        if is_awaited(function) and "If cancelled" not in " ".join((function.__doc__ or "").split())
    }
    assert not gaps, once_each(gaps)
