"""The `list` command. It prints a generated file, since importing the tables would load JAX.

`python -m purejaxrl.cli.catalog` rewrites that file, and a test checks that it is current.
"""

from collections.abc import Iterable
from pathlib import Path

from purejaxrl.cli.parser import parse_command

CATALOG_PATH = Path(__file__).with_suffix(".txt")


def run_list_command(args: list[str]) -> None:
    """Prints the names of the agents and environments, and the pairs that have a preset."""
    parse_command("list", {}, args, operand_count=0)
    print(CATALOG_PATH.read_text("utf-8"), end="")


def format_catalog() -> str:
    """Returns the output of `list`, from the library's tables."""
    from purejaxrl.agents import AGENTS
    from purejaxrl.envs import list_env_names
    from purejaxrl.envs.adapters.suites import SUITES
    from purejaxrl.games import list_game_names
    from purejaxrl.presets import PRESETS

    pairs = [(agent, env) for agent, presets in PRESETS.items() for env in presets]
    lines = ["Agents:"]
    for name, agent_type in AGENTS.items():
        lines.append(_format_row(name, (agent_type.__doc__ or "").splitlines()[:1]))
    lines += ["", "Environments and games, and the agents that have a preset:"]
    for name in [*list_env_names(), *list_game_names()]:
        lines.append(_format_row(name, (agent for agent, env in pairs if env == name)))
    lines += ["", "Suites that require an extra:"]
    for suite in SUITES:
        presets = (f"{agent} on {env}" for agent, env in pairs if env.startswith(suite))
        lines.append(_format_row(f"{suite}/TASK", presets))
    return "\n".join(lines) + "\n"


def _format_row(name: str, items: Iterable[str]) -> str:
    return f"  {name:<28}{', '.join(items)}".rstrip()


if __name__ == "__main__":
    CATALOG_PATH.write_text(format_catalog(), "utf-8")
