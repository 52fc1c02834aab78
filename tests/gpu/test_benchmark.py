"""The benchmark row for GPU arrays."""

import sys

from aiompi.datatypes.cuda import driver

from .test_gpu import stand_in  # noqa: F401


def test_it_measures_with_a_gpu_and_says_why_not_without(launcher, stand_in, tmp_path):  # noqa: F811
    source = """
        from aiompi import COMM_WORLD
        from aiompi.bench.probes import gpu
        print(gpu.why_unusable() or (await gpu.against_driver(COMM_WORLD, 4096, 1)).value > 0)
    """
    assert launcher.run("-n", 2, source=source, env=stand_in).lines == ["True"] * 2
    (tmp_path / driver.LIBRARY).write_text("no library")
    command = sys.executable, "-m", "aiompi.bench", "--rows", "GPU"
    job = launcher.start_command(*command, env={"LD_LIBRARY_PATH": str(tmp_path)}).finish()
    assert "skipped: GPU buffers need the CUDA driver, which can't be loaded" in job.out, job.err
