"""Data parallelism. A test process has one device, so a script runs the checks that need four."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from helpers.probes import assert_config_error
from helpers.toy import ENV, ToyAgent, run_toy_agent

import purejaxrl as prl


def test_data_parallel_matches_single_device_and_divides_work(tmp_path):
    script = Path(__file__).with_name("on_four_devices.py")
    variables = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, script, tmp_path], env=os.environ | variables, check=True)


def test_data_parallel_supports_one_device():
    assert run_toy_agent(data_parallel=True).scores.item() == run_toy_agent().scores.item() == 40


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ("all", "must be a subset of jax.devices"),
        (jax.devices() * 2, "must not contain duplicates"),
        (None, "must be True or False"),
    ],
)
def test_data_parallel_rejects_invalid_devices(devices, message):
    with assert_config_error(message):
        prl.train(ToyAgent(), ENV, jax.random.key(0), 80, data_parallel=devices)
