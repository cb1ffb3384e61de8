"""Loads the result files of all machines. This module does not import JAX."""

import json
from pathlib import Path

RESULTS_DIRECTORY = Path(__file__).with_name("results")
# The keys are the CPU family and whether it has AVX-512.
_AMD_MICROARCHITECTURES = {(25, False): "Zen 3", (25, True): "Zen 4", (26, True): "Zen 5"}


def load_results(suite, include_errors=False):
    """Returns the rows of `suite` by hardware, with CPUs first and then the newest JAX first."""
    paths = RESULTS_DIRECTORY.glob(f"{suite}-*-jax*.json")
    paths = sorted(paths, key=lambda path: path.name.split("-jax")[::-1], reverse=True)
    files = [json.loads(path.read_text()) for path in paths]
    files.sort(key=lambda file: file["machine"]["backend"] != "cpu")
    return {
        format_hardware(file["machine"]): {
            label: row
            for label, row in file["rows"].items()
            if include_errors or "error" not in row
        }
        for file in files
    }


def load_primary_rows(suite):
    """Returns the rows of `suite` for the first hardware in the order of `load_results`."""
    return next(iter(load_results(suite).values()))


def load_merged_rows(suite):
    """Returns the rows of `suite` from all machines, and a caption that names those machines.

    Scores depend little on the machine, but timings do. So each row gets a `footnote` symbol for
    its timing, which is empty for the file with the most rows.
    """
    merged_rows, sources = {}, []
    results = sorted(load_results(suite).items(), key=lambda item: -len(item[1]))
    for index, (hardware, rows) in enumerate(results):
        footnote = "†" * index
        merged_rows |= {label: row | {"footnote": footnote} for label, row in rows.items()}
        sources.append(f"{footnote} {format_source(hardware, rows)}".lstrip())
    return merged_rows, "; ".join(sources)


def format_source(hardware, rows):
    """Returns a caption with `hardware` and the purejaxrl versions that produced `rows`."""
    versions = sorted({row["version"] for row in rows.values()})
    return f"on {hardware}, purejaxrl {' and '.join(versions)}"


def format_hardware(machine):
    """Returns the device and JAX version of `machine`, such as "2 Zen 5 cores, jax 0.11.2"."""
    device = f"{machine['devices']} x {machine['device']}"
    if machine["backend"] == "cpu":
        cpu_name = machine["cpu"]
        if "AMD" in cpu_name:
            key = machine["cpu_family"], "AVX-512" in cpu_name
            cpu_name = _AMD_MICROARCHITECTURES.get(key, cpu_name)
        device = f"{machine['cores']} {cpu_name} cores"
    return f"{device}, jax {machine['versions']['jax']}"
