from collections.abc import Callable
from typing import Any

def replace_method(
    owner: type,
    name: str,
    make_function: Callable[[Any], Any],
    locks: bool,
    wrap_coroutine: Callable[[Any], Any] | None,
) -> None: ...
