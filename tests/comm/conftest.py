"""The fixtures of the core's tests serve here too."""

from ..core.conftest import each_protocol, each_transport, turnstile  # noqa: F401
