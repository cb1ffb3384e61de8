"""Compares a saved config with a current one. `config_serialization` specifies their layout."""

from collections.abc import Iterator, Mapping

from purejaxrl.experiments.storage.config_serialization import FieldDict, serialize_config
from purejaxrl.experiments.storage.migrations.library_names import adopt_current_names
from purejaxrl.type_aliases import JSON

_MAX_VALUE_LENGTH = 80


def diff_configs(
    saved: JSON,
    current: JSON,
    path: str = "",
    ignore_code: bool = False,
    is_attribute: bool = False,
) -> Iterator[str]:
    """Yields one message for each setting that differs. A missing field equals its default.

    Args:
        saved: The config in a run directory.
        current: The config of the current value.
        path: The dotted name of the value, for the messages.
        ignore_code: Whether to accept edits to user code, which may add and remove captured names.
        is_attribute: Whether the value is inside the attributes of an installed object. The names
            of those vary between versions, so a missing one is not a difference.
    """
    if saved == current:
        return
    are_lists = isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current)
    if are_lists and any(isinstance(item, dict | list) for item in saved):
        saved, current = dict(enumerate(saved)), dict(enumerate(current))
    are_dicts = isinstance(saved, dict) and isinstance(current, dict)
    if are_dicts:
        saved = adopt_current_names(saved, current)
    if not are_dicts or saved.get("type") != current.get("type"):
        yield f"{path.lstrip('.')} was {_format_value(saved)} and is now {_format_value(current)}"
        return
    for key in saved | current:
        saved_value, current_value = saved.get(key), current.get(key)
        if key == "code":
            if saved_value != current_value and not ignore_code:
                yield f"the code of {path.lstrip('.')} has changed"
        elif key in ("fields", "attributes"):
            are_attributes = is_attribute or key == "attributes"
            allow_missing = are_attributes or (ignore_code and "code" in current)
            pairs = _pair_fields(saved_value or {}, current_value or {}, allow_missing)
            for name, saved_field, current_field in pairs:
                yield from diff_configs(
                    saved_field, current_field, f"{path}.{name}", ignore_code, are_attributes
                )
        else:
            yield from diff_configs(
                saved_value, current_value, f"{path}.{key}", ignore_code, is_attribute
            )


def _pair_fields(
    saved: Mapping[str, JSON], current: Mapping[str, JSON], allow_missing: bool
) -> Iterator[tuple[str, JSON, JSON]]:
    """Yields the name, the saved config and the current config of each field to compare."""
    factories = current.default_factories if isinstance(current, FieldDict) else {}
    for name in {**saved, **current}:
        if name in saved and name in current:
            yield name, saved[name], current[name]
        elif name in factories or not allow_missing:
            default = serialize_config(factories[name]()) if name in factories else None
            yield name, saved.get(name, default), current.get(name, default)


def _format_value(config: JSON) -> str:
    text = str(config.get("type", config) if isinstance(config, dict) else config)
    return text if len(text) <= _MAX_VALUE_LENGTH else text[: _MAX_VALUE_LENGTH - 3] + "..."
