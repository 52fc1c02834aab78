"""The fixtures of the core's tests serve here too."""

from ..core.conftest import blocker, each_protocol, each_transport  # noqa: F401
