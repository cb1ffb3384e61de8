"""Renders the generated tables and paragraphs of the manual from the result files."""

import statistics
from typing import NamedTuple

from result_reader import load_primary_rows, load_results
from table_formatting import (
    format_cell,
    format_count,
    format_merged_table,
    format_ratio,
    format_roofline_fraction,
    format_score,
    format_tables,
)

BASELINE_NAMES = {"rejax": "rejax", "sb3": "stable-baselines3"}
_IMPLEMENTATION_NAMES = BASELINE_NAMES | {"native": "own"}
_AGENT_CLASS_NAMES = {"qlearning": "QLearning", "reinforce": "Reinforce"}
# By environment and agent. The key "" holds the target for all other agents.
_TARGET_SCORES = {
    "CartPole-v1": {"reinforce": 475, "": 495},
    "Acrobot-v1": {"a3c": -83, "a2c": None, "reinforce": None, "": -80},
    "Pendulum-v1": dict.fromkeys(["ddpg", "td3", "sac"], -155)
    | {"a2c": None, "reinforce": None, "": -165},
    "MountainCar-v0": dict.fromkeys(["ppo", "dqn", "c51"], -110),
    "MountainCarContinuous-v0": {"": 90},
    "brax/inverted_pendulum": {"": 950},
}
# By game: the target for the better of PPO and PQN, and the score that gymnax publishes for PPO.
MINATAR_REFERENCE_SCORES = {
    "Breakout": (60, 28),
    "Asterix": (30, 15),
    "Freeway": (60, 58),
    "SpaceInvaders": (160, 131),
    "Seaquest": (None, None),
}


class ParsedLabel(NamedTuple):
    agent: str
    class_name: str
    env: str


def parse_label(label):
    """Parses a row label of the form "[default ]<agent> on <env>"."""
    agent, _, env = label.removeprefix("default ").partition(" on ")
    return ParsedLabel(agent, _AGENT_CLASS_NAMES.get(agent, agent.upper()), env)


def render_throughput(suite):
    """Renders the paired benchmarks of `suite`."""

    def generate_cells(rows):
        for label, row in rows.items():
            if "ratio" not in row:
                continue
            (_, throughput), (baseline, _) = row["per_second"].items()
            yield (
                label,
                format_count(throughput),
                _IMPLEMENTATION_NAMES.get(baseline, baseline.replace("_", " ")),
                format_ratio(row),
                row.get("target") and round(row["target"], 2),
                format_roofline_fraction(throughput, row),
                " / ".join(f"{max(seconds, 0):.1f}" for seconds in row["compile_seconds"].values()),
            )

    header = "Workload", "A second", "Against", "Ratio", "Target", "Of the floor", "Compile s, each"
    return format_tables(suite, header, generate_cells)


def render_gpu_timings():
    """Renders the timings that `gpu_check.py` saved."""

    def generate_cells(rows):
        for label, row in rows.items():
            if "per_second" in row:
                throughputs = ", ".join(
                    f"{name} {format_count(throughput)}"
                    for name, throughput in row["per_second"].items()
                )
                speedup = format_ratio(row) if "ratio" in row else None
                yield label, throughputs, speedup, row.get("target"), row.get("max_difference")

    header = "Workload", "Steps/s", "First over second", "Target", "Largest relative difference"
    tables = format_tables("gpu", header, generate_cells).replace("measure.py gpu", "make test-gpu")
    return tables or "No card has results yet."


def render_offline_profiles():
    """Renders the kernel launches and memory traffic of one iteration on an H100."""

    def generate_cells(rows):
        for label, row in rows.items():
            for name, profile in row.get("profiles", {}).items():
                megabytes = f"{profile['traffic_bytes'] / 1e6:,.0f}"
                yield label, name, f"{profile['launches']:,}", megabytes, profile["conditionals"]

    header = "Workload", "Path", "Launches", "MB moved", "Conditionals"
    return format_tables("offline", header, generate_cells)


def render_kernel_resources():
    """Renders the registers and shared memory of each Triton kernel."""

    def generate_cells(rows):
        for label, row in rows.items():
            for name, kernel in row.get("kernels", {}).items():
                shared_kib = kernel["shared_bytes"] // 1024
                yield label, name, kernel["registers"], kernel["spilled_bytes"], shared_kib

    header = "Workload", "Kernel", "Registers", "Bytes spilled", "Shared KiB"
    return format_tables("offline", header, generate_cells)


def _get_ratios_without_target(rows):
    return [row["ratio"] for row in rows.values() if not row["target"]]


def render_ppo_summary():
    """Renders PPO's mean speedup and peak memory, as one list item for each machine."""
    lines = []
    for hardware, rows in load_results("speed").items():
        if not (ratios := _get_ratios_without_target(rows)):
            continue
        speedup = statistics.geometric_mean(ratios)
        line = f"- On {hardware}: the rows without a target average {speedup:.2f} times rejax"
        if peaks := [row["peak_mib"] for row in rows.values() if "peak_mib" in row]:
            our_peak, rejax_peak = (max(peak[name] for peak in peaks) for name in ("ours", "rejax"))
            line += f"; peak memory {our_peak:.0f} MiB against rejax's {rejax_peak:.0f}"
        lines.append(f"{line}.")
    return "\n".join(lines)


def render_ppo_environments():
    """Renders PPO's geometric mean speedups over rejax, by kind of environment and seed count."""
    seed_labels = "1 seed", "6 seeds"
    groups = {"Classic control": [False], "MinAtar": [True], "All": [False, True]}

    def generate_cells(rows):
        def format_mean(minatar_flags, suffixes):
            ratios = [
                row["ratio"]
                for label, row in rows.items()
                if ("MinAtar" in label) in minatar_flags and label.endswith(suffixes)
            ]
            return f"{statistics.geometric_mean(ratios):.2f}" if ratios else None

        for name, flags in groups.items():
            yield name, *(format_mean(flags, suffixes) for suffixes in (*seed_labels, seed_labels))

    header = "Geometric mean of the speedup over rejax", *seed_labels, "Both"
    return format_tables("ppo-environments", header, generate_cells)


def compute_time_ratio(rows, baseline, reached_only=False, drop_count=0):
    """Returns the geometric mean of the time to a score of `baseline`, divided by ours.

    Args:
        rows: The rows of the time-to-score suite.
        baseline: A key of `BASELINE_NAMES`.
        reached_only: Whether to exclude rows in which `baseline` did not reach the target.
        drop_count: The number of largest ratios to exclude.
    """
    ratios = [
        row[baseline]["seconds"] / row["ours"]["seconds"]
        for row in rows.values()
        if baseline in row and (row[baseline]["reached"] or not reached_only)
    ]
    return statistics.geometric_mean(sorted(ratios, reverse=True)[drop_count:])


def render_time_to_score():
    """Renders each library's time to reach the target score, and the mean ratios."""

    def format_result(result):
        if result is None:
            return None
        text = f"{'' if result['reached'] else 'over '}{format_cell(result['seconds'])}"
        text += f" + {result['compile_seconds']:.1f}" * bool(result["compile_seconds"])
        return f"{text}; {result['score']:.0f}" + " (p)" * (result.get("settings") == "published")

    def generate_cells(rows):
        for label, row in rows.items():
            _, class_name, env = parse_label(label)
            results = (format_result(row.get(library)) for library in ("ours", *BASELINE_NAMES))
            yield class_name, env, row["target"], *results
        for title, options in {
            "without compiling": {},
            "the same, where the peer reached the score": {"reached_only": True},
            "the same, less the largest ratio": {"drop_count": 1},
        }.items():
            ratios = (compute_time_ratio(rows, baseline, **options) for baseline in BASELINE_NAMES)
            yield "Times ours", title, None, 1, *(f"**{ratio:.1f}**" for ratio in ratios)

    header = "Agent", "Environment", "Score", "Ours", *BASELINE_NAMES.values()
    return format_tables("time-to-score", header, generate_cells)


def render_startup():
    """Renders the duration of new processes, with an empty and with a full compilation cache."""

    def generate_cells(rows):
        for label, row in rows.items():
            if "command" in row:
                command, script = row["command"], row.get("script")
                seconds = (*command["seconds"], *(script["seconds"] if script else [None] * 2))
                yield f"`{label}`", *seconds, script and round(command["peak_mib"])

    header = "`purejaxrl ...`", "Empty cache, s", "Full cache, s"
    header += "As a script: empty, s", "As a script: full, s", "Peak MiB"
    return format_tables("startup", header, generate_cells)


def compute_process_ratio(rows, baseline):
    """Returns the geometric mean of `baseline`'s process time to a score, divided by ours."""
    ratios = [row[baseline] / row["ours"] for row in rows.values() if baseline in row]
    return statistics.geometric_mean(ratios)


def render_process_time_to_score():
    """Renders the duration of a new process that trains to the target score, for each library."""

    def generate_cells(rows):
        for label, row in rows.items():
            if "ours" in row:
                _, class_name, env = parse_label(label)
                yield class_name, env, *map(row.get, ("ours", *BASELINE_NAMES))
        ratios = (compute_process_ratio(rows, baseline) for baseline in BASELINE_NAMES)
        yield "Our speedup", "geometric mean", None, *(f"**{ratio:.1f}**" for ratio in ratios)

    header = "Agent", "Environment", "Ours, s", *(f"{name}, s" for name in BASELINE_NAMES.values())
    return format_tables("startup", header, generate_cells)


def render_headline():
    """Renders the README's summary of throughput and time to a score."""
    speedups = []
    for class_name, suite, label_prefix in [
        ("PPO", "speed", "CartPole"),
        ("DQN", "value-based", "DQN, "),
        ("SAC", "continuous", "SAC"),
    ]:
        single_seed, multi_seed = (
            row["ratio"]
            for label, row in load_primary_rows(suite).items()
            if label.startswith(label_prefix)
        )
        speedups.append(f"{class_name} {single_seed:.1f} and {multi_seed:.1f}")
    ppo_speedup = statistics.geometric_mean(_get_ratios_without_target(load_primary_rows("speed")))
    rows = load_primary_rows("time-to-score")
    time_ratios = [
        compute_time_ratio(rows, baseline, drop_count=drop_count)
        for drop_count in (0, 1)
        for baseline in BASELINE_NAMES
    ]
    startup_rows = load_primary_rows("startup")
    time_ratios += [compute_process_ratio(startup_rows, baseline) for baseline in BASELINE_NAMES]
    return (
        "- **The same work as rejax,** on CartPole or Pendulum with one seed and with 8 to 32, in "
        f"times as fast: {', '.join(speedups)}. PPO averages {ppo_speedup:.1f} on other tasks.\n"
    ) + (
        "- **Time to a score** in classic control: {:.1f} times sooner than rejax and {:.0f} times "
        "sooner than stable-baselines3, or {:.1f} and {:.0f} without our best pair. In a new "
        "process, with imports and compilation, the ratios are {:.1f} and {:.1f}."
    ).format(*time_ratios)


def render_agent_costs():
    """Renders the throughput, compile time and peak memory of every agent at each size."""

    def generate_cells(rows):
        for label, row in rows.items():
            if "run" not in row:
                continue
            run, train = row["run"], row.get("train")
            throughput = run["per_second"]
            yield (
                *label.split(", "),
                format_count(throughput),
                format_roofline_fraction(throughput, row),
                round(1000 * run["fixed_seconds"]),
                train and format_count(train["per_second"]),
                " / ".join(f"{costs['compile_seconds']:.1f}" for costs in (run, train) if costs),
                round(row["peak_mib"]),
            )

    header = (
        "Agent",
        "Size",
        "`run`, steps/s",
        "Of the floor",
        "Each call, ms",
        "`train`, steps/s",
        "Compile s, `run` / `train`",
        "Peak MiB",
    )
    return format_tables("table", header, generate_cells)


def render_operation_latencies():
    """Renders the latency of evaluation, saving and loading."""

    def generate_cells(rows):
        for label, row in rows.items():
            if "run" in row:
                continue
            for operation, latency in ({"": row} if "seconds" in row else row).items():
                yield (
                    label,
                    operation,
                    *(f"{max(latency[key], 0):.3f}" for key in ("first_seconds", "seconds")),
                )

    return format_tables("table", ("Work", "", "First time, s", "Again, s"), generate_cells)


def render_run_overhead():
    """Renders the overheads of `prl.run`, with their targets."""

    def generate_cells(rows):
        base, more_steps, more_runs = rows["growth"].values()
        yield (
            "`run` with progress, evaluation and a save every 10 s, over the bare `train`",
            format_ratio(rows["overhead"]),
            "0.95",
        )
        yield (
            "Compiles in a second call with other coefficients, seeds and budget",
            rows["recompiles"]["compiles"],
            0,
        )
        yield (
            "Peak MiB, and with ten times the steps",
            f"{base['peak_mib']:.0f}, {more_steps['peak_mib']:.0f}",
            "no more",
        )
        yield (
            "Time with 80 runs over that with 8",
            more_runs["seconds"] / base["seconds"],
            "at most 10",
        )
        yield "25 settings x 8 seeds, times rejax's vmapped sweep", format_ratio(rows["sweep"]), 2.5
        yield (
            "Seconds to refuse a job that cannot fit in memory",
            rows["memory_check"]["seconds"],
            "at once",
        )

    return format_tables("experiments", ("Measure", "Result", "Target"), generate_cells)


def render_large_replay():
    """Renders the memory use of a replay buffer with a million transitions."""
    row = load_primary_rows("value-based")["Breakout, a million transitions"]
    return (
        "The full buffer of a million Breakout transitions takes {:.3f} GB. `run` peaks at {:.0f} "
        "MiB with ten thousand and {:.0f} with a million."
    ).format(row["buffer_gb"], *row["run_peak_mib"].values())


def render_precision_scores():
    """Renders the presets' scores in float32 and bfloat16."""

    def generate_cells(rows):
        for label, row in rows.items():
            if "ratio" not in row:
                _, class_name, env = parse_label(label)
                yield class_name, env, format_score(row["float32"]), format_score(row["bfloat16"])

    header = "Agent", "Environment", "float32", "bfloat16"
    return format_tables("precision", header, generate_cells)


def _is_recurrent_task(label):
    return "memory" in label.casefold()


def render_preset_scores(*agents):
    """Renders the preset scores of `agents`, except for recurrent tasks and repeated games."""

    def generate_cells(rows):
        for label, row in sorted(rows.items(), key=lambda item: parse_label(item[0]).env):
            agent, class_name, env = parse_label(label)
            is_in_other_table = _is_recurrent_task(label) or any(
                keyword in label for keyword in ("default", "Hotelling", "Dilemma")
            )
            if agent in agents and not is_in_other_table:
                targets = _TARGET_SCORES.get(env, {})
                yield (
                    env,
                    class_name,
                    format_count(row["env_steps"]),
                    row.get("core_seconds") and f"{row['core_seconds']:.1f}{row['footnote']}",
                    format_score(row),
                    targets.get(agent, targets.get("")),
                )

    header = "Environment", "Agent", "Steps", "Core seconds a seed", "Score", "Target"
    return format_merged_table("scores", header, generate_cells)


def render_default_scores():
    """Renders the scores of default hyperparameters and of a random policy."""

    def generate_cells(rows):
        for label, row in rows.items():
            if "random" in row:
                _, class_name, env = parse_label(label)
                env_steps = format_count(row["env_steps"])
                yield env, class_name, env_steps, format_score(row), row["random"]

    header = "Environment", "Agent", "Steps", "Score", "Random policy"
    return format_tables("scores", header, generate_cells)


def render_recurrent_scores():
    """Renders the scores on partially observable tasks, with and without a recurrent layer."""

    def generate_cells(rows):
        for label, row in rows.items():
            if _is_recurrent_task(label):
                yield label, format_count(row["env_steps"]), format_score(row)

    return format_tables("scores", ("Agent and task", "Steps", "Score"), generate_cells)


def render_repeated_games():
    """Renders A3C's scores in the repeated games, relative to the best response."""

    def generate_cells(rows):
        for row in rows.values():
            if "best_reply" in row:
                yield (
                    "The dilemma, against tit-for-tat and Pavlov",
                    format_score(row),
                    row["best_reply"],
                    f"{row['score'] / row['best_reply']:.0%} (92%)",
                    "{:.1f} cooperating, {:.1f} defecting".format(*row["constant_policy_returns"]),
                )
            if "profit_per_round" in row:
                profit, best_profits = statistics.mean(row["profit_per_round"]), row["best"]
                yield (
                    "Hotelling's game, profit a round",
                    profit,
                    best_profits["round_by_round"],
                    f"{profit / best_profits['round_by_round']:.0%} (95%)",
                    f"{best_profits['constant']:.3f} at best",
                )

    header = "Game", "A3C", "Best possible", "Share (target)", "Constant policies"
    return format_tables("scores", header, generate_cells)


def render_minatar_scores():
    """Renders the MinAtar scores, with the reference scores on each game's first line."""

    def generate_cells(rows):
        for game, reference_scores in MINATAR_REFERENCE_SCORES.items():
            for label, row in sorted(rows.items(), reverse=True):
                if game in label:
                    seed_scores = ", ".join(f"{score:.0f}" for score in row["seeds"])
                    yield (
                        game,
                        parse_label(label).class_name,
                        format_count(row["env_steps"]),
                        f"{row['core_seconds']:.0f}{row['footnote']}",
                        f"**{row['score']:.1f}** ({seed_scores})",
                        row["training_return"][-1],
                        *reference_scores,
                    )
                    reference_scores = None, None

    header = (
        "Game",
        "Agent",
        "Steps",
        "Core seconds a seed",
        "Score (each seed)",
        "Last training return",
        "Target",
        "gymnax's PPO",
    )
    return format_merged_table("minatar", header, generate_cells)


def render_playing_strength():
    """Renders AlphaZero's match results, with the training cost on each game's first line."""
    targets = {"GRhino 3": "75%", "GRhino 4": "50%"}

    def generate_cells(rows):
        for game, row in rows.items():
            training_cells = game, f"{row['seconds'] / 60:.1f}", format_count(row["games"])
            for opponent, match in row.items():
                if isinstance(match, dict) and "wins" in match:
                    yield (
                        *training_cells,
                        opponent,
                        "{wins}, {draws}, {losses}".format(**match),
                        "{:.0%} ({:.0%} to {:.0%})".format(match["score"], *match["interval"]),
                        targets.get(opponent),
                    )
                    training_cells = None, None, None

    header = (
        "Game",
        "Minutes",
        "Games learnt from",
        "Opponent",
        "Wins, draws, losses",
        "Points (95% interval)",
        "Target",
    )
    return format_tables("strength", header, generate_cells)


# The keys are the names in the manual's `<!-- name arguments -->` markers.
RENDERERS = {
    "around_training": render_operation_latencies,
    "cost_of_run": render_run_overhead,
    "defaults": render_default_scores,
    "every_agent": render_agent_costs,
    "gpu_timings": render_gpu_timings,
    "headline": render_headline,
    "kernel_resources": render_kernel_resources,
    "large_replay": render_large_replay,
    "memory": render_recurrent_scores,
    "minatar": render_minatar_scores,
    "offline_profiles": render_offline_profiles,
    "ppo_environments": render_ppo_environments,
    "ppo_summary": render_ppo_summary,
    "precision_scores": render_precision_scores,
    "process_time_to_score": render_process_time_to_score,
    "races": render_throughput,
    "repeated_games": render_repeated_games,
    "scores": render_preset_scores,
    "startup": render_startup,
    "strength": render_playing_strength,
    "time_to_score": render_time_to_score,
}
