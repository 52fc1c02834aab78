"""GPU arrays in real jobs, against a stand-in for the CUDA driver.

``make test-gpu`` sets GPU_LIBRARIES, and then the same programs use those libraries and a real GPU.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from aiompi.datatypes.cuda import driver

HERE = Path(__file__).parent
STAND_IN = HERE / "standin_driver.c"
LIBRARIES = os.environ.get("GPU_LIBRARIES", "stand-in").split()
LIMIT = 180


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    """The environment in which ``libcuda.so.1`` is the stand-in."""
    directory = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-pthread", "-o", directory / driver.LIBRARY, STAND_IN]
    subprocess.run(command, check=True, timeout=LIMIT)
    return {"LD_LIBRARY_PATH": os.pathsep.join([str(directory), os.getenv("LD_LIBRARY_PATH", "")])}


@pytest.fixture(params=LIBRARIES)
def run(request, launcher):
    env = request.getfixturevalue("stand_in") if request.param == "stand-in" else {}

    def run(options, program, *names):
        arguments = [*options.split(), HERE / program, request.param, *names]
        job = launcher.start(*arguments, env=env).finish(limit=LIMIT)
        assert (job.returncode, "Traceback" in job.err) == (0, False), job.out + job.err
        assert "deadlock" not in job.err
        return job.out.split()

    return run


def test_every_kind_of_call(run):
    names = re.findall(r"@scenario\nasync def (\w+)", (HERE / "scenarios.py").read_text())
    assert run("-n 3", "scenarios.py") == names


def test_over_tcp(run):
    names = ["host_and_gpu_buffers_mix", "a_cancelled_send_arrives_whole"]
    names += ["a_cancelled_receive_puts_its_message_back"]
    assert run("-n 3 --transport tcp", "scenarios.py", *names) == names


def test_a_long_kernel_is_no_deadlock(run):
    assert run("-n 2", "long_kernel.py") == ["2.0"] * 2


def test_an_mpi4py_program(run):
    assert run("-n 2 --mpi4py", "mpi4py_program.py") == ["done"] * 2


def test_the_host_cannot_touch_the_stand_ins_memory(stand_in):
    code = "from libraries import *; ctypes.string_at(library('stand-in', 0).empty(1).address, 1)"
    ended = subprocess.run(
        [sys.executable, "-c", f"import resource; resource.setrlimit(4, (0, 0)); {code}"],
        cwd=HERE,
        env=os.environ | stand_in,
        timeout=LIMIT,
    )
    assert ended.returncode == -11


def test_every_name_prototype_and_constant_is_that_of_the_header(tmp_path):
    nvcc = shutil.which("nvcc")
    places = [Path("/usr/local/cuda"), *([Path(nvcc).resolve().parents[1]] if nvcc else [])]
    include = next(
        (each / "include" for each in places if (each / "include/cuda.h").exists()), None
    )
    if include is None:
        pytest.skip("the CUDA toolkit, which has cuda.h, is not installed")
    compiler = ["cc", f"-I{include}", "-Wno-enum-compare"]
    subprocess.run([*compiler, "-fsyntax-only", "-DWITH_HEADER", STAND_IN], check=True, timeout=60)
    header = subprocess.check_output([*compiler, "-E", include / "cuda.h"], text=True, timeout=60)
    claims = {"sizeof(CUDA_MEMCPY2D)": ctypes.sizeof(driver.CUDA_MEMCPY2D)}
    for field, _ in driver.CUDA_MEMCPY2D._fields_:
        claims[f"offsetof(CUDA_MEMCPY2D, {field})"] = getattr(driver.CUDA_MEMCPY2D, field).offset
    for name, value in vars(driver).items():
        if name.startswith(("CU_", "CUDA_ERROR")):
            claims[name] = value
    for name, kinds in driver.PROTOTYPES.items():
        # The header has renamed each function to the version that it exports.
        [parameters] = re.findall(rf"CUresult\s+{name}\(([^)]*)\)", header)
        for parameter, kind in zip(parameters.split(","), kinds, strict=True):
            declared = re.sub(r"\w+$", "", parameter.strip())
            is_pointer = f"__builtin_classify_type(({declared})0) == 5"
            claims[f"{is_pointer} /* {name}: {parameter} */"] = kind is ctypes.c_void_p or hasattr(
                kind, "contents"
            )
            claims[f"sizeof({declared}) /* {name} */"] = ctypes.sizeof(kind)
    lines = [f'printf("%llu\\n", (unsigned long long)({each}));' for each in claims]
    includes = [f"#include <{name}.h>" for name in ("stddef", "stdio", "cuda")]
    (tmp_path / "probe.c").write_text("\n".join([*includes, "int main(void) {", *lines, "}"]))
    subprocess.run([*compiler, "-o", "probe", "probe.c"], cwd=tmp_path, check=True, timeout=60)
    printed = subprocess.check_output([tmp_path / "probe"], timeout=60).split()
    assert dict(zip(claims, map(int, printed), strict=True)) == claims
