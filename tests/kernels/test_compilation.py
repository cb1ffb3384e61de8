import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

SCRIPT = Path(__file__).with_name("compile_kernels.py")
COMPUTE_CAPABILITIES = ["80", "90"]
MIN_SHARED_BYTES = 99 * 1024  # of any GPU of compute capability 8.0 or later
EXPECTED_KERNELS = {
    "CartPole-v1": ["forward_kernel", "rollout_kernel", "update_kernel"],
    "Pendulum-v1": ["forward_kernel", "gradient_kernel", "optimizer_kernel", "rollout_kernel"],
    "Breakout-MinAtar": ["forward_kernel", "gradient_kernel", "optimizer_kernel"],
    "MountainCar-v0": ["rollout_kernel", "update_kernel"],
}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU compiles them in the other tests")
def test_kernels_compile_without_spills():
    python_path = os.pathsep.join(map(str, (SCRIPT.parents[2], SCRIPT.parents[2] / "benchmarks")))
    variables = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": python_path}
    command = [sys.executable, SCRIPT, *COMPUTE_CAPABILITIES]
    all_resources = json.loads(subprocess.check_output(command, env=variables))
    for compute_capability in COMPUTE_CAPABILITIES:
        resources = all_resources[compute_capability]
        assert {name: sorted(kernels) for name, kernels in resources.items()} == EXPECTED_KERNELS
        for kernels in resources.values():
            for usage in kernels.values():
                assert usage["spilled_bytes"] == 0, (compute_capability, resources)
                assert usage["shared_bytes"] <= MIN_SHARED_BYTES, (compute_capability, resources)
