"""Validation that every swept or changed setting of an experiment has an effect."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from purejaxrl import training
from purejaxrl.errors import ConfigError
from purejaxrl.experiments.execution.plan import CompilationGroup, ExperimentPlan, RunConfig
from purejaxrl.experiments.execution.trace_cache import compute_cached
from purejaxrl.experiments.sweeps import Label
from purejaxrl.unused_settings import (
    Variant,
    find_traced_usage,
    make_unused_error,
    require_used_settings,
)

# In order of cost. A printed jaxpr omits its constants, so only the last proves equivalence.
_PROGRAM_SUMMARIES: tuple[Callable[[jax.stages.Traced], object], ...] = (
    lambda program: program.out_info,
    lambda program: str(program.jaxpr),
    lambda program: program.lower().as_text(),
)


def require_effective_settings(plans: Sequence[ExperimentPlan]) -> None:
    """Raises `ConfigError` for a setting that has no effect in any of `plans`.

    All of `plans` must have the same options and sweep.
    """
    options, axes = plans[0].options, plans[0].axes
    env_steps = max(plan.env_steps for plan in plans)
    for name in ("eval_every", "snapshot_every"):
        if (period := getattr(options, name) or 0) > env_steps:
            raise ConfigError(
                f"{name}={period} has no effect: it exceeds env_steps={env_steps}. Lower it, or "
                "set allow_unused"
            )
    swept_names = [name for name, labels in axes.labels.items() if len(set(labels)) > 1]
    variants = [_make_variant(plan, group) for plan in plans for group in plan.groups]
    require_used_settings(variants, swept_names)
    for plan in plans:
        for name in swept_names:
            if len(plan.groups) > 1 and "." not in name and _is_static_and_unused(plan, name):
                raise make_unused_error(name, *plan.user_configs[0])


def _make_variant(plan: ExperimentPlan, group: CompilationGroup) -> Variant:
    first_seed_runs = group.runs[:: len(plan.axes.seeds)]
    configs = [plan.user_configs[plan.axes.get_point_index(run)] for run in first_seed_runs]
    config = plan.get_config(group.runs[0])
    usage = compute_cached(
        "usage", config, lambda: find_traced_usage(training.trace_programs(*config))
    )
    return Variant(configs, usage)


def _is_static_and_unused(plan: ExperimentPlan, name: str) -> bool:
    """Returns whether the points that differ only in the static field `name` train identically."""
    reference_configs: dict[tuple[Label, ...], RunConfig] = {}
    is_static = False
    for point, config in zip(plan.axes.points, plan.configs, strict=True):
        other_labels = tuple(label for key, label in point.items() if key != name)
        reference = reference_configs.setdefault(other_labels, config)
        if reference is not config:
            if not _are_equivalent(reference, config):
                return False
            is_static |= len({jax.tree.structure(reference), jax.tree.structure(config)}) > 1
    return is_static


def _are_equivalent(left: RunConfig, right: RunConfig) -> bool:
    """Returns whether two configs have equal leaves and trace to the same programs."""
    left_leaves, right_leaves = jax.tree.leaves(left), jax.tree.leaves(right)
    if len(left_leaves) != len(right_leaves):
        return False
    if not all(map(np.array_equal, left_leaves, right_leaves)):
        return False
    left_programs, right_programs = training.trace_programs(*left), training.trace_programs(*right)
    return all(
        summarize(left_program) == summarize(right_program)
        for summarize in _PROGRAM_SUMMARIES
        for left_program, right_program in zip(left_programs, right_programs, strict=True)
    )
