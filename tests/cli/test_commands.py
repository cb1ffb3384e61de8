import pytest
from PIL import Image

import purejaxrl as prl
from purejaxrl import cli
from purejaxrl.cli import agent_options, catalog

SMALL_SETTINGS = "num_envs=2 num_steps=8 num_epochs=1 num_minibatches=2 torso.sizes=4"
SMALL_FLAGS = " ".join(f"--{setting}" for setting in SMALL_SETTINGS.split())


def test_train_saves_run_for_evaluate_plot_and_render(run_command):
    output = run_command(
        f"train PPO cartpole-v1 {SMALL_FLAGS} --env-steps 3.2e2 --seeds 5 6 --no-normalize-rewards "
        "--sweep learning-rate=1e-3,3e-3 --sweep env.gravity=9,12 --env.max-steps-in-episode 5 "
        "--directory 'a rün' --plot out/curve.png --csv log.csv --eval-episodes 4"
    ).out
    run = prl.load("a rün")
    assert repr(run) in output
    assert run.scores.sizes == {"learning_rate": 2, "env.gravity": 2, "seed": 2}
    agent, env = run.setup(learning_rate=3e-3, **{"env.gravity": 12})
    assert (agent.num_envs, agent.torso, agent.normalize_rewards) == (2, prl.MLP((4,)), False)
    assert agent.gamma == prl.preset("ppo", "CartPole-v1").agent.gamma
    assert (env.params.gravity, env.time_limit) == (12, 5)

    header, *rows = run_command("evaluate 'a rün' --episodes 4 --at env.gravity=9").out.splitlines()
    mean_column = header.split().index("mean")
    assert [row.split()[mean_column] for row in rows] == ["5"] * 4
    run_command("plot 'a rün' --metric value_loss --smoothing 3")
    run_command("plot 'a rün' --sweep")
    run_command("render 'a rün' --seed 6 --best --at learning_rate=3e-3 env.gravity=9")
    for path in ("out/curve.png", "a rün/value_loss.png", "a rün/sweep.png"):
        assert Image.open(path).format == "PNG"
    assert Image.open("a rün/episode.gif").n_frames == 5


def test_train_applies_wrappers_and_plot_saves_grid_values(run_command, get_error):
    run_command(
        f"train ppo cliffwalking-v0 {SMALL_FLAGS} --env-steps 32 --env.max-steps-in-episode 6 "
        "--env.action-repeat 2 --sweep env.sticky-actions=0,0.25 --log-points 1 "
        "--eval-episodes 0 --directory cliff"
    )
    assert prl.load("cliff").setup(**{"env.sticky_actions": 0.25}).env.time_limit == 3
    run_command("plot cliff --values --at env.sticky_actions=0.25")
    assert Image.open("cliff/values.png").format == "PNG"
    assert "--seed selects a policy, so it requires --values" in get_error("plot cliff --seed 0")
    assert "must be a run on a two-player game" in get_error(
        "arena cliff@env.sticky_actions=0 random"
    )


def test_train_sets_opponents_and_plot_saves_dilemma_figure(run_command, get_error):
    run_command(
        f"train ppo prisonersdilemma-v0 {SMALL_FLAGS} --env-steps 32 --env.rounds 5 --log-points 2 "
        "--env.opponents 'Tit for_tat' PAVLOV --sweep env.noise=0,0.2 --eval-episodes 0 "
        "--directory pool"
    )
    env = prl.load("pool").setup(**{"env.noise": 0.2}).env
    assert (env.simulator.pool.names, env.params.noise) == (("tit-for-tat", "pavlov"), 0.2)
    run_command("plot pool --dilemma --at env.noise=0.2")
    assert Image.open("pool/dilemma.png").format == "PNG"
    assert "--sweep and --dilemma are mutually" in get_error("plot pool --dilemma --sweep")


def test_compare_applies_overrides_per_agent(run_command):
    agents = f"'ppo {SMALL_SETTINGS}' 'ppo {SMALL_SETTINGS} learning_rate=0'"
    output = run_command(
        f"compare {agents} --envs CartPole-v1 --seeds 2 --env-steps 32 --eval-episodes 4 "
        "--directory study"
    ).out
    assert all(text in output for text in ("iqm", "probability", "learning_rate=0"))
    frozen_run = prl.load(f"study/ppo {SMALL_SETTINGS} learning_rate=0/CartPole-v1")
    assert frozen_run.metrics.kl.max() == pytest.approx(0, abs=1e-6)


def test_catalog_file_is_current():
    assert catalog.CATALOG_PATH.read_text("utf-8") == catalog.format_catalog(), catalog.__doc__


def test_list_shows_presets(run_command):
    rows = [line.split() for line in run_command("list").out.splitlines()]
    assert ["Pendulum-v1", "ppo,", "a3c,", "a2c,", "reinforce,", "ddpg,", "td3,", "sac"] in rows
    assert ["Pong-misc"] in rows
    assert "CliffWalking-v0" in [row[0] for row in rows if row]


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("trian", "did you mean 'train'"),
        ("train ppo", "usage: purejaxrl train AGENT ENV"),
        ("train pop CartPole-v1", "did you mean 'ppo'"),
        ("train ppo Cartpol", "did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --learning-rat 1", "did you mean '--learning-rate'"),
        ("train ppo CartPole-v1 --target-kl 0.1", "did you mean '--max-kl'"),
        ("train ppo CartPole-v1 --no-norm_adv", "did you mean '--normalize-advantages'"),
        ("train ppo CartPole-v1 --total-timesteps 1", "did you mean '--env-steps'"),
        ("train ppo CartPole-v1 --sweep vf-coef=1,2", "did you mean 'value_coef'"),
        ("train dqn CartPole-v1 --clip-coef 1", "no equivalent flag"),
        ("train dqn CartPole-v1 --double False", "write --double or --no-double"),
        ("train ppo CartPole-v1 --gamma 1.5", "gamma must be"),
        ("train ppo CartPole-v1 --learning-rate fast", "learning_rate must be"),
        ("train ppo CartPole-v1 --learning-rate 0,001", "learning_rate must be"),
        ("train ppo CartPole-v1 --seeds 1 000", "'1 000' has a leading zero"),
        ("train ppo CartPole-v1 --num-minibatches 7", "num_minibatches=7"),
        ("train ppo CartPole-v1 --env-steps 10", "env_steps=10"),
        ("train ppo CartPole-v1 --env-steps", "--env-steps needs a value"),
        ("train ppo CartPole-v1 --torso cnn", "torso CNN"),
        ("train ppo CartPole-v1 --optimizer adma", "did you mean 'adam'"),
        ("train ppo CartPole-v1 --plot curve.doc", "must end in .png"),
        ("train ppo CartPole-v1 --sweep gamma", "expected NAME=VALUE"),
        ("train ppo CartPole-v1 --directory a b", "quote spaces"),
        ("train ppo CartPole-v1 --accelerator", "accelerator preset"),
        ("train ppo PrisonersDilemma-v0 --env.opponents random pavlow", "did you mean 'pavlov'"),
        ("train ppo PrisonersDilemma-v0 --sweep env.noise=0,2", "noise must be"),
        ("compare ppo", "compare requires --envs"),
        ("compare ppo --envs ,", "compare requires --envs"),
        ("compare ppo ppo --envs CartPole-v1", "listed more than once"),
        ("compare 'ppo env.gravity=1' --envs CartPole-v1", "cannot override"),
        ("evaluate nowhere", "not a run directory"),
    ],
)
def test_command_reports_invalid_input_in_one_line(command_line, message, get_error):
    assert message in get_error(command_line)


@pytest.mark.parametrize(
    ("flags", "expected_arguments"),
    [
        ("--distributed AUTO", (None, None, None)),
        ("--distributed=localhost:1 2 1", ("localhost:1", 2, 1)),
    ],
)
def test_distributed_flag_initializes_jax_and_is_not_passed_to_run(
    flags, expected_arguments, get_error, monkeypatch
):
    calls = []
    monkeypatch.setattr("jax.distributed.initialize", lambda *args: calls.append(args))
    assert "env_steps=10" in get_error(f"train ppo CartPole-v1 {flags} --env-steps 10")
    assert calls == [expected_arguments]


def test_main_without_arguments_lists_commands(run_command):
    assert "train AGENT ENV" in run_command("").out


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_requires_no_operands(command, run_command, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        run_command(f"{command} --help")
    assert f"purejaxrl {command}" in capsys.readouterr().out


def test_resolve_settings_keeps_configured_module_of_named_class():
    agent = prl.PQN(torso=prl.CNN(), memory=prl.GRU(8))
    settings = agent_options.resolve_settings(agent, {"torso": "MLP", "memory": "gru"})
    assert settings == {"torso": prl.PQN().torso, "memory": prl.GRU(8)}
    sweep = agent_options.resolve_sweep(agent, {"memory": ("lstm", None)})
    assert sweep == {"memory": [prl.LSTM(), None]}
