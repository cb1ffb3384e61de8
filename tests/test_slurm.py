import os
import subprocess
import sys

import pytest

from purejaxrl.slurm import get_device_variables

SLURM_VARIABLES = {
    "SLURM_STEP_NODELIST": "node[1-2]",
    "SLURM_LOCALID": "0",
    "SLURM_GTIDS": "0",
    "CUDA_VISIBLE_DEVICES": "4,5,6,7",
}
SECOND_TASK = {"SLURM_LOCALID": "1", "SLURM_GTIDS": "2,3"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, "0,1,2,3"),
        (SECOND_TASK, "2,3"),
        (SECOND_TASK | {"SLURM_GPUS_PER_TASK": "a100:4"}, "0,1,2,3"),
        (SECOND_TASK | {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=4"}, "0,1,2,3"),
        (SECOND_TASK | {"SLURM_TRES_PER_TASK": "gres/gpu:a100:2,cpu=8"}, "2,3"),
        (SECOND_TASK | {"CUDA_VISIBLE_DEVICES": "5"}, "0"),
        ({"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
    ],
)
def test_get_device_variables_lists_all_gpus_of_task(variables, expected):
    assert get_device_variables(SLURM_VARIABLES | variables).get("JAX_LOCAL_DEVICE_IDS") == expected


def test_import_sets_device_ids_only_under_slurm():
    assert get_device_variables({"CUDA_VISIBLE_DEVICES": "0,1"}) == {}
    code = "import os, purejaxrl; print(os.environ['JAX_LOCAL_DEVICE_IDS'])"
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | SLURM_VARIABLES, text=True
    )
    assert output.strip() == "0,1,2,3"
