"""Every number in the libfabric binding, against what a C compiler makes of the real headers."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from aiompi.transports.ofi import abi

from ..fabrics import WIDE

HEADERS = "fabric domain endpoint cm eq rma tagged atomic errno"
pytestmark = pytest.mark.skipif(
    not (WIDE or (Path("/usr/include/rdma/fabric.h").exists() and shutil.which("cc"))),
    reason="libfabric's headers or a C compiler are not installed",
)
ONLY_THE_START = {"fi_domain_attr"}
KINDS = {"i": "sizeof(int)", "s": "sizeof(ssize_t)", "u": "sizeof(uint64_t)", "p": "sizeof(void*)"}


def claims():
    """Pairs of a C expression and the value that the binding takes it to have."""
    yield "FI_VERSION(1, 18)", abi.API_VERSION
    yield f"sizeof(struct fi_cq_err_entry) <= {abi.ERROR_ENTRY_ROOM}", 1
    for letter, size in KINDS.items():
        yield size, ctypes.sizeof(abi.TYPES[letter])
    for name, value in vars(abi).items():
        if name.startswith("FI_"):
            yield name, value
        elif isinstance(value, type) and hasattr(value, "_fields_"):
            if name not in ONLY_THE_START:
                relation = ">=" if name == "fi_cq_err_entry" else "=="
                yield f"sizeof(struct {name}) {relation} {ctypes.sizeof(value)}", 1
            for field, _ in value._fields_:
                yield f"offsetof(struct {name}, {field})", getattr(value, field).offset
                yield f"sizeof(((struct {name}*)0)->{field})", getattr(value, field).size
    for table, (owner, field, word) in abi.TABLES.items():
        yield f"offsetof(struct {owner}, {field})", word * abi.WORD
        yield f"_Generic(((struct {owner}*)0)->{field}, struct {table}*: 1, default: 0)", 1
    for table, field, word, signature in abi.CALLS.values():
        yield f"offsetof(struct {table}, {field})", word * abi.WORD
        # This compiles only with the right number of arguments, and pointers in the right places.
        result, letters = signature.split(":")
        arguments = ", ".join("(void*)0" if letter == "p" else "1" for letter in letters)
        call = f"((struct {table}*)0)->{field}({arguments})"
        yield f"sizeof({call})", ctypes.sizeof(abi.TYPES[result])


def test_every_size_offset_and_constant_is_that_of_the_headers(tmp_path):
    expected = dict(claims())
    includes = [f"rdma/{name if name == 'fabric' else 'fi_' + name}" for name in HEADERS.split()]
    lines = [f"#include <{name}.h>" for name in ["stddef", "stdio", *includes]]
    lines += ["int main(void) {"]
    lines += [f'printf("%llu\\n", (unsigned long long)({each}));' for each in expected]
    (tmp_path / "probe.c").write_text("\n".join([*lines, "}"]))
    command = ["cc", "-Werror=int-conversion", "-o", "probe", "probe.c"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    printed = subprocess.check_output([tmp_path / "probe"], timeout=60).split()
    assert dict(zip(expected, map(int, printed), strict=True)) == expected
    assert len(expected) > 300
