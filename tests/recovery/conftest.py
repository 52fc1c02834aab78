"""Fixtures that run one test on each transport."""

import pytest

from ..core.conftest import blocker  # noqa: F401
from ..launch.conftest import launcher  # noqa: F401
from ..rma.conftest import each_transport  # noqa: F401
from ..transports.fabrics import JOBS, needs_libfabric


def on_each_transport(ranks, env=None, **options):
    """Fixture parameters, whose value is the transport's name."""
    jobs = [(name, name, {}, []) for name in ("shm", "tcp")]
    jobs += [("ofi", label, variables, [needs_libfabric]) for label, variables in JOBS.items()]
    return [
        pytest.param(
            name,
            id=label,
            marks=[
                pytest.mark.ranks(ranks, transport=name, env=variables | (env or {}), **options),
                *marks,
            ],
        )
        for name, label, variables, marks in jobs
    ]


@pytest.fixture(params=on_each_transport(5, on_failure="continue", timeout=30))
def five_ranks(request):
    """Five ranks, in a job that continues when one dies."""
    return request.param


@pytest.fixture(params=on_each_transport(3, env={"AIOMPI_BUDGET": "256K"}, timeout=30))
def trio(request):
    """Three ranks with a small budget."""
    return request.param


@pytest.fixture(params=on_each_transport(5, env={"AIOMPI_BUDGET": "256K"}, timeout=30))
def five_on_a_budget(request):
    """Five ranks. The value is their budget."""
    return 256 << 10
