"""Settings are parsed strictly, and a mistake is named with what would do."""

import re
from pathlib import Path

import pytest

from aiompi.config import Settings
from aiompi.errors import MPIError

PAGE = Path(__file__).parents[1] / "docs" / "settings.md"


def read(**variables):
    return Settings.from_environment({f"AIOMPI_{name}": text for name, text in variables.items()})


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("BUDGET", "0", 0),
        ("BUDGET", " 4097 ", 4097),
        ("BUDGET", "100B", 100),
        ("BUDGET", "64k", 64 << 10),
        ("BUDGET", "3 MiB", 3 << 20),
        ("BUDGET", "2GB", 2 << 30),
        ("RING_SIZE", "4K", 4 << 10),
        ("RING_SIZE", "64M", 64 << 20),
        ("SPIN", "0", 0.0),
        ("SPIN", "5e-5", 0.00005),
        ("SPIN", "5E-5", 0.00005),
        ("GRACE", ".5", 0.5),
        ("SINGLE_COPY", "0", False),
        ("SINGLE_COPY", "Off", False),
        ("SINGLE_COPY", "YES", True),
        ("TRANSPORTS", "tcp, shm,tcp,", ("tcp", "shm")),
    ],
)
def test_a_variable_sets_its_own_setting_and_no_other(name, text, value):
    assert read(**{name: text}) == Settings(**{name.lower(): value})
    assert Settings.from_environment(read(**{name: text}).variables()) == read(**{name: text})


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("BUDGET", "-1", "a size from 0"),
        ("BUDGET", "1.5G", "a size"),
        ("BUDGET", "lots", "with K, M or G"),
        ("EAGER_LIMIT", "65537", "from 0 to 65536"),
        ("RING_SIZE", "4095", "from 4096"),
        ("SLICE_SIZE", "0", "from 64"),
        ("GRACE", "-1", "seconds"),
        ("GRACE", "nan", "seconds"),
        ("GRACE", "1e999", "seconds"),
        ("SPIN", "5us", "seconds"),
        ("SINGLE_COPY", "2", "1 or 0"),
        ("TRANSPORTS", ",", "shm,tcp"),
    ],
)
def test_a_bad_value_is_named_with_what_would_do(name, text, advice):
    with pytest.raises(ValueError, match=f"^AIOMPI_{name}='{text}': expected .*{advice}") as raised:
        read(**{name: text})
    assert isinstance(raised.value, MPIError)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("TRANSPORT", "TRANSPORTS"), ("EAGERLIMIT", "EAGER_LIMIT"), ("budget", "BUDGET")],
)
def test_a_misspelled_name_is_refused_with_the_right_one(typed, meant):
    with pytest.raises(ValueError, match=rf"AIOMPI_{typed} is not .* mean AIOMPI_{meant}\?"):
        read(**{typed: "1"})


def test_a_name_like_no_setting_is_logged_and_ignored(caplog):
    assert read(COLOUR="blue") == Settings()
    assert caplog.messages == ["AIOMPI_COLOUR is not a setting; ignored"]


def test_empty_and_foreign_variables_are_passed_over(caplog):
    environment = {"AIOMPI_BUDGET": " ", "BUDGET": "1", "_AIOMPI_SPIN": "1"}
    assert Settings.from_environment(environment) == Settings()
    assert not caplog.messages


def test_the_manual_lists_every_setting_with_its_true_default():
    rows = re.findall(r"^\| `AIOMPI_(\w+)` \| (?:`(.+?)`|unset) \|", PAGE.read_text(), re.MULTILINE)
    assert sorted(name.lower() for name, _ in rows) == sorted(Settings._fields)
    assert read(**dict(rows)) == Settings()
    assert all(text or not getattr(Settings(), name.lower()) for name, text in rows)
