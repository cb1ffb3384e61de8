"""Parsing and labelling of sweeps. An experiment has one run for each sweep point and seed."""

import dataclasses
import functools
import itertools
import math
import numbers
from collections.abc import Mapping, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from purejaxrl.errors import ConfigError, resolve_name
from purejaxrl.experiments.overrides import get_recorded_fields
from purejaxrl.lazy_imports import xr
from purejaxrl.type_aliases import Setting
from purejaxrl.validation import validate_int

type Sweep = Mapping[str, Sequence[Setting]] | Sequence[Mapping[str, Setting]] | None
type Label = float | str  # a swept value as an xarray coordinate

MAX_RUNS = 100_000
MAX_SEED = 2**31 - 1
_MAX_LISTED_VALUES = 8  # in an error message


@dataclasses.dataclass(frozen=True)
class SweepAxes:
    """The labels of an experiment's runs, which are indexed by sweep point and then by seed.

    Attributes:
        labels: For each swept name, the labels of its grid axis, or else its label at each point.
        grid: Whether the points are the Cartesian product of `labels`, rather than a list.
        seeds: The seeds of every point.
    """

    labels: dict[str, list[Label]]
    grid: bool
    seeds: list[int]

    @functools.cached_property
    def points(self) -> list[dict[str, Label]]:
        """The labels of each sweep point, by swept name."""
        return combine_sweep_values(self.labels, self.grid)

    @property
    def run_count(self) -> int:
        """The number of runs."""
        return len(self.points) * len(self.seeds)

    @functools.cached_property
    def label_texts(self) -> dict[str, dict[Label, str]]:
        """The text of each label, with four significant digits if that keeps the labels unique."""
        texts = {}
        for name, labels in self.labels.items():
            rounded = {
                label: f"{label:.4g}" if isinstance(label, float) else str(label)
                for label in labels
            }
            are_unique = len(set(rounded.values())) == len(rounded)
            texts[name] = rounded if are_unique else {label: str(label) for label in labels}
        return texts

    def get_point_index(self, run_index: int) -> int:
        """Returns the index of a run's sweep point."""
        return run_index // len(self.seeds)

    def get_seed(self, run_index: int) -> int:
        """Returns the seed of a run."""
        return self.seeds[run_index % len(self.seeds)]

    def get_selector(self, point_index: int) -> dict[str, Label]:
        """Returns the `**point` arguments that select a sweep point in the methods of `Run`."""
        return self.points[point_index] if self.grid else {"point": point_index}

    def format_point(self, point_index: int) -> str:
        """Returns the settings of a sweep point as text, which is empty if there is no sweep."""
        text = ", ".join(
            f"{name}={self.label_texts[name][label]}"
            for name, label in self.points[point_index].items()
        )
        return text if self.grid else f"{point_index}: {text}"

    def to_data_array(self, values: np.ndarray, **trailing_axes: np.ndarray) -> xr.DataArray:
        """Returns `[runs, *trailing_axes]` values as `[*sweep axes, seed, *trailing_axes]`."""
        point_axes = self.labels if self.grid else {"point": range(len(self.points))}
        coords: dict[str, Sequence[Label] | np.ndarray] = {
            name: list(labels) for name, labels in point_axes.items()
        }
        coords |= {"seed": list(self.seeds), **trailing_axes}
        shape = [len(labels) for labels in coords.values()]
        array = xr.DataArray(values.reshape(shape), coords, list(coords))
        if self.grid:
            return array
        return array.assign_coords({key: ("point", labels) for key, labels in self.labels.items()})

    def find_points(self, point: Mapping[str, Setting]) -> list[int]:
        """Returns the indices of the sweep points that have the settings in `point`."""
        indices = list(range(len(self.points)))
        for name, value in point.items():
            if name == "point" and not self.grid:
                indices = [index for index in indices if index == value]
                continue
            name = resolve_name("swept setting", name, self.labels or ["(none)"])
            label = format_label(value)
            indices = [index for index in indices if _labels_match(self.points[index][name], label)]
            if not indices:
                raise ConfigError(
                    f"no sweep point matches {name}={value!r}; the swept values are "
                    f"{_format_values(self.labels[name])}"
                )
        return indices

    def find_run(self, seed: int | None, point: Mapping[str, Setting]) -> int:
        """Returns the index of the run with `seed`, or else the first seed, at `point`."""
        if seed is not None and seed not in self.seeds:
            raise ConfigError(f"seed must be one of {_format_values(self.seeds)}, got {seed!r}")
        point_indices = self.find_points(point)
        if len(point_indices) != 1:
            names = ", ".join(self.labels) if self.grid else f"point (0 to {len(self.points) - 1})"
            raise ConfigError(f"choose one point of the sweep by {names}")
        seed_index = 0 if seed is None else self.seeds.index(seed)
        return point_indices[0] * len(self.seeds) + seed_index


def parse_sweep(
    sweep: Sweep, seeds: int | Sequence[int]
) -> tuple[SweepAxes, dict[str, list[Setting]]]:
    """Validates `sweep` and `seeds`, and returns their axes and the value behind each label."""
    is_grid = sweep is None or isinstance(sweep, Mapping)
    values = _parse_grid(sweep or {}) if is_grid else _parse_point_list(sweep)
    seeds = _parse_seeds(seeds)
    lengths = [len(column) for column in values.values()]
    run_count = len(seeds) * (math.prod(lengths) if is_grid else lengths[0])
    if run_count > MAX_RUNS:
        raise ConfigError(f"sweep and seeds define {run_count} runs, and the limit is {MAX_RUNS}")
    labels = {name: _make_labels(name, column, is_grid) for name, column in values.items()}
    return SweepAxes(labels, is_grid, seeds), values


def combine_sweep_values[Value](
    columns: Mapping[str, Sequence[Value]], is_grid: bool
) -> list[dict[str, Value]]:
    """Returns the Cartesian product of `columns` if `is_grid`, and otherwise their rows."""
    rows = itertools.product(*columns.values()) if is_grid else zip(*columns.values(), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]


def format_label(value: Setting) -> Label:
    """Returns the label of a swept value: a number or a string as it is, or else a short text."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = np.asarray(value)[()]
        # Converted through text, so that a float32 0.1 has the label 0.1.
        value = float(str(value)) if isinstance(value, np.floating) else value.tolist()
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, nn.Module):
        arguments = [
            name if field is True else str(format_label(field))
            for name, field in get_recorded_fields(value).items()
            if field is not False
        ]
        return f"{type(value).__name__}({', '.join(arguments)})"
    if isinstance(value, functools.partial):
        arguments = [str(format_label(argument)) for argument in value.args]
        arguments += [f"{name}={format_label(item)}" for name, item in value.keywords.items()]
        return f"{format_label(value.func)}({', '.join(arguments)})"
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return str(tuple(value) if isinstance(value, list) else value)


def _parse_grid(sweep: Setting) -> dict[str, list[Setting]]:
    values = {}
    for name, column in sweep.items():
        is_ordered = np.iterable(column) and not isinstance(column, str | Mapping | set)
        values[name] = list(itertools.islice(column, MAX_RUNS + 1)) if is_ordered else []
        if not values[name]:
            raise ConfigError(f"sweep[{name!r}] must be a list of values, got {column!r}")
    return values


def _parse_point_list(sweep: Setting) -> dict[str, list[Setting]]:
    points = list(sweep) if np.iterable(sweep) else []
    if not points or not all(isinstance(point, Mapping) and point for point in points):
        raise ConfigError("sweep must be a dict of lists, or a list of dicts")
    if any(point.keys() != points[0].keys() for point in points):
        raise ConfigError(f"every point of sweep must set the same names: {', '.join(points[0])}")
    return {name: [point[name] for point in points] for name in points[0]}


def _parse_seeds(seeds: Setting) -> list[int]:
    if isinstance(seeds, str) or not np.iterable(seeds):
        return list(range(validate_int("seeds", seeds, maximum=MAX_RUNS)))
    if isinstance(seeds, jax.Array) and jnp.issubdtype(seeds.dtype, jax.dtypes.prng_key):
        raise ConfigError("seeds must be integers, not PRNG keys")
    values = [
        validate_int("seeds", seed, 0, MAX_SEED) for seed in itertools.islice(seeds, MAX_RUNS + 1)
    ]
    if not values or len(set(values)) < len(values):
        raise ConfigError(
            f"seeds must be a count or a list without duplicates, got {_format_values(values)}"
        )
    return values


def _make_labels(name: str, values: list[Setting], require_unique: bool) -> list[Label]:
    labels = [format_label(value) for value in values]
    if any(isinstance(label, str) for label in labels):
        labels = [str(label) for label in labels]
    if not require_unique or len(set(labels)) == len(labels):
        return labels
    if not any(callable(value) for value in values):
        raise ConfigError(f"sweep[{name!r}] has duplicate values: {_format_values(labels)}")
    return [f"{label}#{index}" for index, label in enumerate(labels)]  # all lambdas have one name


def _labels_match(left: Label, right: Label) -> bool:
    """Returns whether two labels are equal, comparing numbers in float32."""
    if isinstance(left, numbers.Real) and isinstance(right, numbers.Real):
        return bool(np.float32(left) == np.float32(right))
    return str(left) == str(right)


def _format_values(values: Sequence[Label]) -> str:
    """Returns `values` as a list literal, truncated if it is long."""
    ellipsis = ", ..." if len(values) > _MAX_LISTED_VALUES else ""
    return f"[{', '.join(map(repr, values[:_MAX_LISTED_VALUES]))}{ellipsis}]"
