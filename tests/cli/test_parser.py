import collections
import random

import pytest

import purejaxrl as prl
from purejaxrl.cli import agent_options
from purejaxrl.cli.flags import Flag, build_field_flags, build_parameter_flags
from purejaxrl.cli.parser import parse_flags
from purejaxrl.cli.values import parse_assignments, parse_literal, parse_text, parse_value
from purejaxrl.experiments.overrides import apply_overrides

FLAGS = {
    "v_min": Flag(None, ""),
    "path": Flag("50%s", "Uses 5% of %(prog)s.", parse_text, "PATH"),
    "sweep": Flag(None, "", parse_assignments),
    "double": Flag(True, ""),
    "torso.layer_norm": Flag(False, ""),
}
FRAGMENTS = [
    *"0 1 -1 0.5 1e999 nan inf 1j 1,000 007 none true ... mlp lstm adam kl é".split(),
    *"{[1]} {1:2} {1} [[1],[1,2]] () b'a' 1if '\\d' - -- -x = , ( ] ' % ~x".split(),
    *["", " ", "\0", "\n", "\udce9", "9" * 400, "9" * 5000, "(" * 300, "-" * 5000 + "1"],
    "9" * 400 + "+1j",
]


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("", {}),
        ("--v_min -1e3", {"v_min": -1000}),
        ("--v-min -.5 -2", {"v_min": (-0.5, -2)}),
        ("--v-min=-3 4 --v-min 5", {"v_min": (-3, 4, 5)}),
        ("--path=--a_b=c", {"path": "--a_b=c"}),
        ("--path 1,000", {"path": "1,000"}),
        ("--path @a_100%s", {"path": "@a_100%s"}),
        ("--no-double --torso.layer-norm", {"double": False, "torso.layer_norm": True}),
        ("--double --torso.no-layer-norm", {"double": True, "torso.layer_norm": False}),
        ("--double --no_double", {"double": False}),
        ("--v-min 1 500", {"v_min": (1, 500)}),
        ("--sweep a=64,128 b=[2,500]", {"sweep": {"a": (64, 128), "b": [2, 500]}}),
        ("--sweep=a=0,0.25 b=1,8,128", {"sweep": {"a": (0, 0.25), "b": (1, 8, 128)}}),
    ],
)
def test_parse_flags_returns_only_present_flags(command_line, expected):
    assert parse_flags("train", FLAGS, command_line.split()) == expected


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--v-m 1", "unknown flag '--v-m'; did you mean '--v-min'"),
        ("--%s=-x", "unknown flag '--%s'"),
        ("-x", "unknown flag '-x'"),
        ("-- 1", "unknown flag '--'"),
        ("--v-min=", "--v-min needs a value"),
        ("--v-min --v-min 1", "--v-min needs a value"),
        ("--double=false", "write --double or --no-double"),
        ("--torso.no-layer-norm 1", "write --torso.layer-norm or --torso.no-layer-norm"),
    ],
)
def test_parse_flags_rejects_invalid_flag(command_line, message):
    with pytest.raises(prl.ConfigError, match=message):
        parse_flags("train", FLAGS, command_line.split())


@pytest.mark.parametrize(
    "text", ["1,000", "-1,000.5", "1,024", "2,500", "500,000", "10,000,50,000", "1,500,2,500"]
)
def test_parse_flags_rejects_thousands_separator(text):
    for args in (["--v-min", text], ["--v-min", "3", text], ["--sweep", f"a={text}"]):
        with pytest.raises(prl.ConfigError, match=f"{args[0]}: .* thousands separator"):
            parse_flags("train", FLAGS, args)


def test_help_shows_defaults_and_percent_signs_verbatim(capsys, monkeypatch):
    monkeypatch.setenv("PYTHON_COLORS", "0")
    with pytest.raises(SystemExit, match=r"^0$"):
        parse_flags("train", FLAGS, ["--unknown", "-h"])
    output = " ".join(capsys.readouterr().out.split())
    assert "--path PATH Uses 5% of %(prog)s. (default: 50%s)" in output
    assert "--double, --no-double (default: True)" in output


def test_field_help_follows_method_resolution_order():
    class Parent:
        """A summary.

        Attributes:
            gamma: The discount factor, which is described
                over two lines: at most 1.
            delay: The parent's description.

        References:
            Author et al., 2018: https://example.org/paper
        """

    class Child(Parent):
        """A summary.

        Attributes:
            delay: The child's description.
        """

    flags = build_field_flags(Child, {"gamma": 0.9, "delay": 1, "undocumented": None}, "env.")
    assert flags == {
        "env.gamma": Flag(
            0.9, "The discount factor, which is described over two lines: at most 1."
        ),
        "env.delay": Flag(1, "The child's description."),
        "env.undocumented": Flag(None, ""),
    }


def test_parameter_flags_have_defaults_and_multiline_help():
    flag = build_parameter_flags(prl.arena, ["opening_plies"])["opening_plies"]
    assert flag.default is None
    assert "or to fewer in a very short game." in flag.help


def test_parse_literal_accepts_common_notations():
    texts = ("5e5", "500_000", " None", "FALSE", "clip,kl", "(8,),(4,4)")
    expected = [5e5, 5e5, None, False, ("clip", "kl"), ((8,), (4, 4))]
    assert [*map(parse_literal, texts)] == expected
    for args in (["64,", "32"], ["64", "32"], ["64,32"]):
        assert parse_value(args) == (64, 32)


def test_parse_literal_inverts_repr():
    generator = random.Random(0)
    for _ in range(200):
        values = tuple(
            generator.choice([generator.randrange(-999, 9999), generator.gauss(0, 1e-4), None])
            for _ in range(generator.randrange(2, 5))
        )
        assert parse_literal(repr(values)) == parse_value([*map(repr, values)]) == values


@pytest.mark.parametrize("agent", [prl.PPO(), prl.C51(), prl.A3C()], ids=["ppo", "c51", "a3c"])
def test_random_arguments_are_accepted_or_raise_config_error(agent):
    generator, env, counts = random.Random(0), prl.make("CartPole-v1"), collections.Counter()
    flags = agent_options.build_agent_flags(agent)
    option_strings = [f"--{name}" for name in flags]
    for _ in range(400):
        args = [generator.choice(option_strings if generator.random() < 0.9 else FRAGMENTS)]
        for _ in range(generator.choice([0, 1, 1, 1, 2])):
            args.append("".join(generator.choices(FRAGMENTS, k=generator.choice([1, 1, 3]))))
        try:
            settings = agent_options.resolve_settings(agent, parse_flags("train", flags, args))
            configured_agent, _ = apply_overrides(agent, env, settings)
            configured_agent.validate(env)
            counts["accepted"] += 1
        except prl.ConfigError:
            counts["rejected"] += 1
    assert min(counts["accepted"], counts["rejected"]) > 5
