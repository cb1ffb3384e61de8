"""Reads format 1, and converts it to format 2."""

import csv
import json
import zlib
from pathlib import Path

import jax
import numpy as np

from purejaxrl.experiments.storage.migrations.agent_arrays import migrate_agent_arrays
from purejaxrl.experiments.storage.migrations.env_arrays import migrate_env_arrays
from purejaxrl.type_aliases import JSON

# `make` derives these parameters from others. In format 1 they kept their defaults.
_DERIVED_PARAMETERS = {"CartPole-v1": ("total_mass", "polemass_length")} | {
    f"{name}-bsuite": ("max_steps_in_episode",)
    for name in ("Catch", "DiscountingChain", "MemoryChain", "UmbrellaChain")
}


def migrate_manifest(manifest: JSON, directory: Path) -> JSON:
    """Returns a format 2 manifest, with lists for what format 1 encoded in the JSON key order."""
    checkpoints = {
        name: info | {"format": 1, "paths": list(info["arrays"])}
        for name, info in manifest["parts"].items()
    }
    settings = manifest["settings"]
    sweep_names = order_sweep_names(list(settings["axes"]["labels"]), directory)
    fixed_settings = find_fixed_settings(settings["env"], sweep_names)
    return manifest | {
        "format": 2,
        "parts": checkpoints,
        "sweep_names": sweep_names,
        "settings": settings | {"fixed_settings": fixed_settings},
    }


def migrate_arrays(
    arrays: dict[str, np.ndarray], template: dict[str, jax.ShapeDtypeStruct]
) -> dict[str, np.ndarray]:
    """Returns one run's `arrays` in the layout of `template`. Both use the paths of format 2."""
    arrays = dict(arrays)
    for path in arrays.keys() & template.keys():
        saved, expected = arrays[path], template[path]
        is_rbg_key = saved.dtype == np.uint32 and saved.shape[-1:] == (4,)
        if is_rbg_key and expected.shape == (*saved.shape[:-1], 2):
            arrays[path] = saved[..., :2]  # as `to_typed_key` converts it
    return migrate_agent_arrays(migrate_env_arrays(arrays, template), template)


def read_checkpoint(directory: Path, info: JSON) -> dict[str, np.ndarray]:
    """Reads an orbax checkpoint, which has one Zarr array for each index of `info["paths"]`."""
    import tensorstore

    arrays, checksum = {}, 0
    for index, path in enumerate(info["paths"]):
        dtype, bracket, shape_text = info["arrays"][path].partition("[")
        shape = json.loads(bracket + shape_text)
        if 0 in shape:  # orbax could not save an empty array
            array = np.zeros(shape, dtype)
        else:
            location = {"driver": "file", "path": str(directory / str(index))}
            store = tensorstore.open({"driver": "zarr", "kvstore": location}).result()
            array = store.read().result()
        if list(array.shape) != shape or array.dtype != dtype:
            raise ValueError("format 1 needs the keys of run.json in their original order")
        arrays[path] = array
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    if checksum != info["crc32"]:
        raise ValueError(f"its CRC-32 is {checksum}, expected {info['crc32']}")
    return arrays


def find_fixed_settings(env_config: JSON, sweep_names: list[str]) -> dict[str, JSON]:
    """Returns the saved values of the unswept environment settings whose defaults have changed."""
    if "params" not in (fields := env_config.get("fields", {})):
        return {}
    params, names = fields["params"]["fields"], _DERIVED_PARAMETERS.get(fields["name"], ())
    values = {f"env.{name}": params[name] for name in names if name in params}
    if fields["name"] == "MetaMaze-misc":
        values["env.truncation_is_terminal"] = fields["truncation_is_terminal"]
    return {name: value for name, value in values.items() if name not in sweep_names}


def order_sweep_names(names: list[str], directory: Path) -> list[str]:
    """Returns `names` in the column order of metrics.csv, since a formatter may sort JSON keys."""
    if len(names) < 2 or not (directory / "metrics.csv").is_file():
        return names
    with open(directory / "metrics.csv", encoding="utf-8-sig", errors="replace") as file:
        columns = [name for name in next(csv.reader(file), []) if name in names]
    return columns if sorted(columns) == sorted(names) else names
