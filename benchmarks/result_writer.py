"""Saves result rows in one JSON file for each suite, device and JAX version."""

import datetime
import functools
import json
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

import jax
from result_reader import RESULTS_DIRECTORY

VERSION = metadata.version("purejaxrl")
RECORDED_PACKAGES = (
    "purejaxrl jax jaxlib flax optax gymnax rejax pgx mctx brax playground craftax "
    "stable_baselines3"
).split()


@functools.cache
def describe_machine():
    """Returns the date, hardware and package versions that a result file records."""
    cpuinfo_path = Path("/proc/cpuinfo")
    cpuinfo = cpuinfo_path.read_text() if cpuinfo_path.exists() else ""
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    family = re.search(r"cpu family\s*: (\d+)", cpuinfo)
    return {
        "date": str(datetime.date.today()),
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.device_count(),
        "cpu": (model[1] if model else platform.processor()) + ", AVX-512" * ("avx512f" in cpuinfo),
        "cpu_family": family and int(family[1]),
        "cores": os.cpu_count(),
        "python": sys.version.split()[0],
        "versions": {
            package.name: package.version
            for package in metadata.distributions()
            if package.name in RECORDED_PACKAGES
        },
    }


def get_result_path(suite, directory):
    """Returns `<directory>/<suite>-<device>-jax<version>.json` for this machine."""
    machine = describe_machine()
    cpu = f"{machine['cpu'].partition(',')[0]} {machine['cpu_family']} x{machine['cores']}"
    device = re.sub(r"\W+", "-", cpu if machine["backend"] == "cpu" else machine["device"]).lower()
    return directory / f"{suite.replace('_', '-')}-{device}-jax{jax.__version__}.json"


def load_local_rows(suite, directory=RESULTS_DIRECTORY):
    """Returns the saved rows of `suite` for this device and JAX version, by label."""
    path = get_result_path(suite, directory)
    return json.loads(path.read_text())["rows"] if path.exists() else {}


def save_row(suite, label, row, directory=RESULTS_DIRECTORY):
    """Adds or replaces the row `label`, with floats rounded to four significant digits."""
    rounded_row = json.loads(
        json.dumps(row | {"version": VERSION}), parse_float=lambda text: float(f"{float(text):.4g}")
    )
    rows = load_local_rows(suite, directory) | {label: rounded_row}
    body = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in rows.items())
    header = f'{{"machine": {json.dumps(describe_machine())}, "rows": {{'
    get_result_path(suite, directory).write_text("\n".join([header, body, "}}\n"]))


def format_row(row):
    """Returns `row` as one line, with three significant digits and without its lists."""
    if isinstance(row, dict):
        entries = (
            f"{key} {format_row(value)}"
            for key, value in row.items()
            if not isinstance(value, list)
        )
        return "{" + ", ".join(entries) + "}"
    return f"{row:.3g}" if isinstance(row, float) else str(row)
