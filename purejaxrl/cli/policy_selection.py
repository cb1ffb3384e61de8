"""The flags that select one policy of a saved run, and the seed of its episodes or games."""

from purejaxrl.cli.flags import Flag, Options
from purejaxrl.cli.values import parse_assignments
from purejaxrl.envs import Env
from purejaxrl.experiments.results import Run
from purejaxrl.games import Game
from purejaxrl.matches.player_adapters import MAX_SEED
from purejaxrl.policies.base import Policy
from purejaxrl.type_aliases import Setting
from purejaxrl.validation import validate_int

POLICY_FLAGS = {
    "seed": Flag(None, "The training seed of the policy."),
    "at": Flag(None, "The sweep point of the policy.", parse_assignments, "NAME=VALUE ..."),
    "best": Flag(False, "Select the policy with the best evaluation, instead of the final one."),
    "snapshot": Flag(None, "Select the first snapshot at or after this environment step."),
}
KEY_FLAGS = {"key": Flag(0, "The random seed of the episodes or games.")}


def select_policy_and_env(run: Run, options: Options) -> tuple[Policy, Env | Game]:
    """Returns the policy that `options` select, and the environment that it was trained on."""
    point = select_sweep_point(run, options)
    policy = run.policy(
        options["seed"], best=options["best"], snapshot=options["snapshot"], **point
    )
    return policy, run.setup(**point).env


def select_sweep_point(run: Run, options: Options) -> dict[str, Setting]:
    """Returns the sweep point of `--at`, where a class name such as `cnn` may select a module."""
    point = {}
    for name, value in (options["at"] or {}).items():
        matches = {
            label
            for label in run.axes.labels.get(name, ())
            if str(label).partition("(")[0].casefold() == str(value).casefold()
        }
        point[name] = matches.pop() if len(matches) == 1 else value
    return point


def get_key_seed(options: Options) -> int:
    """Returns the validated value of `--key`."""
    return validate_int("key", options["key"], minimum=0, maximum=MAX_SEED)
