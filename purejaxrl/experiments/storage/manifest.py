"""Parsing and validation of `run.json`. docs/run-directory.md describes its keys."""

import dataclasses
import json
import re
import types
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

from purejaxrl.experiments.execution.run_options import RunOptions
from purejaxrl.experiments.storage.migrations.format_2 import migrate_manifest_keys
from purejaxrl.experiments.storage.migrations.upgrade import upgrade_manifest
from purejaxrl.experiments.sweeps import MAX_RUNS, SweepAxes
from purejaxrl.type_aliases import JSON

FORMAT = 3
MANIFEST_NAME = "run.json"

type Settings = dict[str, JSON]  # everything that determines an experiment's results

_KIND_PATTERN = re.compile(r"[a-z]+(-\d{1,20})?")
_DATA_NAME_PATTERN = re.compile(_KIND_PATTERN.pattern + r"-[0-9a-f]{12}(\.npz)?")


class CheckpointFileInfo(TypedDict):
    """Describes a file that holds checkpoints of one kind, stacked on the first axis."""

    format: int
    kind: str
    runs: list[int | None]  # the run in each row, or None once a later file has replaced the row
    arrays: dict[str, str]  # the dtype and shape of each array, by pytree path


class Manifest(TypedDict):
    """The contents of `run.json`. The optional keys are missing only in a new directory."""

    format: int
    id: str | None
    metrics_file: str | None
    checkpoints: dict[str, CheckpointFileInfo]  # by file name
    logger_state: dict[str, str]
    versions: NotRequired[dict[str, str]]
    settings: NotRequired[Settings]
    sweep_names: NotRequired[list[str]]


class SaveIdentity(NamedTuple):
    """Distinguishes one save from all others, regardless of the formatting of `run.json`."""

    run_id: str | None
    metrics_file: str | None


class NewerFormatError(Exception):
    """A manifest from a later release. The argument is its format."""


def make_empty_manifest() -> Manifest:
    """Returns the defaults of the keys that a manifest may omit."""
    return Manifest(format=FORMAT, id=None, metrics_file=None, checkpoints={}, logger_state={})


def list_data_names(manifest: Manifest) -> set[str]:
    """Returns the names of the entries of `data/` that `manifest` refers to."""
    return {*manifest["checkpoints"], *filter(None, [manifest["metrics_file"]])}


def read_manifest_content(directory: Path) -> bytes | None:
    """Returns the bytes of `run.json` in `directory`, or None if there is no such file."""
    path = directory / MANIFEST_NAME
    return path.read_bytes() if path.is_file() else None


def get_save_identity(manifest: Manifest) -> SaveIdentity:
    """Returns the identity of the save that `manifest` describes."""
    return SaveIdentity(manifest.get("id"), manifest.get("metrics_file"))


def parse_save_identity(content: bytes | None) -> SaveIdentity | bytes | None:
    """Returns the identity in the bytes of `run.json`, or `content` if it is None or corrupt."""
    if content is None:
        return None
    try:
        return get_save_identity(migrate_manifest_keys(json.loads(content)))
    except (ValueError, AttributeError, RecursionError):
        return content


def encode_manifest(manifest: Manifest) -> bytes:
    """Returns `manifest` as UTF-8 JSON. The undecodable bytes of a path become JSON escapes."""
    return json.dumps(manifest, indent=1, ensure_ascii=False).encode(errors="backslashreplace")


def parse_manifest(content: bytes, directory: Path) -> Manifest:
    """Returns the manifest that `content` encodes, in the current format.

    Raises:
        NewerFormatError: If a later release saved it.
        Exception: Of any type, if `content` is corrupt.
    """
    saved = json.loads(content)
    if saved["format"] > FORMAT:
        raise NewerFormatError(saved["format"])
    manifest: Manifest = make_empty_manifest() | upgrade_manifest(saved, directory)
    if not all(map(_DATA_NAME_PATTERN.fullmatch, list_data_names(manifest))):
        raise ValueError("it names a file that is not part of a run")

    settings = manifest["settings"]
    labels, sweep_names = settings["axes"]["labels"], manifest["sweep_names"]
    _require_valid("sweep_names", sorted(sweep_names) == sorted(labels))
    settings["axes"]["labels"] = {name: labels[name] for name in sweep_names}
    settings["run_options"] = dataclasses.asdict(RunOptions(**settings["run_options"]))
    settings.setdefault("init_from_id", None)
    settings.setdefault("forced_changes", [])
    settings.setdefault("fixed_settings", {})
    _validate_settings(settings)
    _require_valid("logger_state", isinstance(manifest["logger_state"], dict))
    _require_valid("logger_state", _is_list_of(list(manifest["logger_state"].values()), str))
    _require_valid("metrics_file", isinstance(manifest["metrics_file"], str | None))
    for name, info in manifest["checkpoints"].items():
        has_valid_kind = bool(_KIND_PATTERN.fullmatch(info["kind"]))
        _require_valid(f"checkpoints.{name}.kind", has_valid_kind)
        _require_valid(f"checkpoints.{name}.kind", name.rpartition("-")[0] == info["kind"])
        _require_valid(f"checkpoints.{name}.runs", _is_list_of(info["runs"], int | None))
    return manifest


def _validate_settings(settings: Settings) -> None:
    for name in ("agent", "env", "sweep"):
        _require_valid(name, isinstance(settings[name]["type"], str))
        _require_valid(name, isinstance(settings[name].get("fields", {}), dict))
    _require_valid("env_steps", isinstance(settings["env_steps"], int))
    _require_valid("init_from", isinstance(settings["init_from"], str | None))
    _require_valid("forced_changes", _is_list_of(settings["forced_changes"], dict))
    _require_valid("fixed_settings", isinstance(settings["fixed_settings"], dict))
    axes = SweepAxes(**settings["axes"])
    _require_valid("axes.seeds", _is_list_of(axes.seeds, int) and len(axes.seeds) > 0)
    run_count = len(axes.seeds)
    for labels in axes.labels.values():
        has_one_type = _is_list_of(labels, str) or _is_list_of(labels, int | float)
        _require_valid("axes.labels", has_one_type and len(labels) > 0)
        _require_valid("axes.labels", not axes.grid or len(set(labels)) == len(labels))
        run_count *= len(labels) if axes.grid else 1
    # `axes.run_count` lists every point, so the limit is checked first.
    _require_valid("axes", run_count <= MAX_RUNS and axes.run_count > 0)


def _is_list_of(value: object, item_type: type | types.UnionType) -> bool:
    return isinstance(value, list) and all(isinstance(item, item_type) for item in value)


def _require_valid(key: str, is_valid: bool) -> None:
    if not is_valid:
        raise ValueError(f"the value of {key} is not valid")
