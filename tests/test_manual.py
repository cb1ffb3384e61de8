"""The manual's code and the notebooks run, on small budgets, and its tables match the results."""

import functools
import importlib
import inspect
import io
import itertools
import json
import math
import pkgutil
import re
import runpy
import shlex
import sys
import types
from pathlib import Path

import docstring_parser
import matplotlib
import pytest

import purejaxrl as prl
from purejaxrl import cli
from purejaxrl.agents import AGENTS
from purejaxrl.cli import agent_options
from purejaxrl.plots.animation import write_gif

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
# test_exporting.py runs the first page in full. The code of the second saves a release's fixtures.
EXCLUDED_PAGES = ("exporting.md", "run-directory.md")
BUDGET_DIVISOR = 50
MAX_EVAL_EPISODES = 4
GTP_ENGINE = Path("/usr/games/gtp-rhino")


def reduce_search(player):
    if hasattr(player, "with_simulations"):
        return player.with_simulations(0)
    if isinstance(player, prl.search.UCTPlayer):  # the command line passes players, not names
        return player.replace(simulations=2)
    return "random" if str(player).startswith("uct") else player


def reduce_training(arguments):
    """Returns smaller arguments for `train` or `run`."""
    agent = arguments["agent"]
    if agent.plays_games:
        sizes = {"num_envs": 8, "simulations": 2, "batch_size": 8, "num_updates": 1}
        agent = agent.replace(**sizes, opponents="random", torso=prl.ResMLP(8, 0))
        return {"agent": agent, "env_steps": 640, "eval_episodes": 0}
    overrides = {"eval_episodes": min(arguments.get("eval_episodes", math.inf), MAX_EVAL_EPISODES)}
    if getattr(agent, "kernels", None) == "triton":  # Triton's interpreter is very slow
        agent = agent.replace(num_steps=4, num_epochs=1, num_minibatches=1)
        return overrides | {"agent": agent, "env_steps": agent.steps_per_iteration, "seeds": 2}
    min_env_steps = getattr(agent, "learning_starts", 0) + agent.steps_per_iteration
    env_steps = max(min_env_steps, int(arguments["env_steps"]) // BUDGET_DIVISOR)
    return overrides | {"env_steps": env_steps}


def reduce_evaluation(arguments):
    """Returns smaller arguments for `evaluate`."""
    return {"episodes": MAX_EVAL_EPISODES}


def reduce_comparison(arguments):
    """Returns smaller arguments for `compare`, whose calls of `run` are reduced as well."""
    return {"envs": arguments["envs"][:1], "seeds": 3}


def reduce_match(arguments):
    """Returns smaller arguments for `arena`."""
    return {"a": reduce_search(arguments["a"]), "b": reduce_search(arguments["b"]), "games": 2}


def override_arguments(monkeypatch, name, get_overrides):
    """Wraps `prl.<name>`, in every module that has it, to apply `get_overrides(arguments)`.

    An override whose name is not a parameter of the function is ignored.
    """
    function = getattr(prl, name)

    @functools.wraps(function)
    def call(*args, **kwargs):
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.arguments.update(get_overrides(bound.arguments))
        return function(*bound.args, **bound.kwargs)

    monkeypatch.setattr(prl, name, call)
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("purejaxrl.") and vars(module).get(name) is function:
            monkeypatch.setattr(module, name, call)


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """The globals for a page's code, which runs in an empty directory with reduced budgets."""
    for module in pkgutil.iter_modules(cli.__path__, "purejaxrl.cli."):
        importlib.import_module(module.name)  # the commands load lazily, and must be patched too
    override_arguments(monkeypatch, "compare", reduce_comparison)
    override_arguments(monkeypatch, "arena", reduce_match)
    override_arguments(monkeypatch, "evaluate", reduce_evaluation)
    override_arguments(monkeypatch, "train", reduce_training)
    override_arguments(monkeypatch, "run", reduce_training)
    # With no vmapped batch sizes, there are fewer programs to compile.
    monkeypatch.setattr("purejaxrl.experiments.execution.scheduler.CPU_WIDTHS", ())
    monkeypatch.setattr("purejaxrl.plots.animation.MAX_FRAMES", 2)
    monkeypatch.setattr("purejaxrl.plots.boards.MAX_PANELS", 2)
    monkeypatch.setattr(
        "purejaxrl.plots.boards.write_gif",
        lambda path, frames, fps: write_gif(path, itertools.islice(frames, 2), fps),
    )
    monkeypatch.setattr(sys, "stdin", io.StringIO("quit\n"))
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    # A dataclass looks up the module that defines it in `sys.modules`.
    monkeypatch.setitem(sys.modules, "manual", page_module := types.ModuleType("manual"))
    return vars(page_module)


def extract_code(page):
    """Yields a page's Python snippets as strings and its commands as argument lists, in order."""
    for language, code in re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            yield code
        elif not language:
            commands = (line for line in code.splitlines() if line.startswith("purejaxrl "))
            yield from (shlex.split(command, comments=True)[1:] for command in commands)


def to_anchor(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


@pytest.mark.filterwarnings("ignore:C51's support", "ignore:AlphaZero's window")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name not in EXCLUDED_PAGES and any(extract_code(page))],
    ids=lambda page: page.name,
)
def test_page_code_runs(page, namespace):
    for code in extract_code(page):
        if isinstance(code, str):
            exec(code, namespace)
        elif GTP_ENGINE.name not in str(code) or GTP_ENGINE.exists():
            assert cli.main(code) == 0, code


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_has_stored_figures_and_runs(path, namespace):
    notebook = json.loads(path.read_text("utf-8"))
    code_cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in code_cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    for output in outputs:
        assert output["output_type"] != "error"
        assert output.get("name") != "stderr"
    for cell in code_cells:
        source = "".join(cell["source"])
        assert source.count("\n") < 80
        exec(source, namespace)


def test_manual_tables_match_benchmark_results(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    render_tables = runpy.run_path(str(ROOT / "benchmarks" / "report.py"))["render_tables"]
    for page in PAGES:
        text = page.read_text("utf-8")
        assert render_tables(text) == text, "run benchmarks/report.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in map(to_anchor, headings)


def test_public_api_has_docstrings_that_match_signatures():
    exports = [
        getattr(module, name) for module in (prl, prl.ops, prl.search) for name in module.__all__
    ]
    methods = [
        member
        for exported_class in filter(inspect.isclass, exports)
        for name, member in vars(exported_class).items()
        if not name.startswith("_") and (inspect.isfunction(member) or isinstance(member, property))
    ]
    assert [member for member in exports + methods if not inspect.getdoc(member)] == []
    for function in filter(inspect.isfunction, exports):
        parameters = docstring_parser.parse(function.__doc__).params
        documented_names = {parameter.arg_name.lstrip("*") for parameter in parameters}
        if documented_names:
            assert documented_names == set(inspect.signature(function).parameters), function


def test_setting_flags_have_help():
    env_names = ["CartPole-v1", "Breakout-MinAtar", "DeepSea-bsuite", "Reacher-misc", "othello"]
    env_names += ["CliffWalking-v0", "PrisonersDilemma-v0", "Hotelling-v0"]
    flag_groups = [
        agent_options.build_agent_flags(agent_class()) for agent_class in AGENTS.values()
    ]
    flag_groups += [agent_options.build_env_flags(prl.make(name)) for name in env_names]
    assert [name for flags in flag_groups for name, flag in flags.items() if not flag.help] == []
