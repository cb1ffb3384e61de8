import sys

import pytest

import purejaxrl as prl


@pytest.mark.parametrize(
    ("name", "module", "requirement"),
    [
        ("brax/hopper", "brax.envs", r"'\.\[brax\]'"),
        ("playground/CheetahRun", "mujoco_playground", r"'\.\[playground\]'"),
        ("craftax/symbolic", "craftax.craftax_env", "--no-deps craftax imageio"),
    ],
)
def test_make_reports_install_command_for_missing_suite(monkeypatch, name, module, requirement):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(prl.ConfigError, match=f"pip install {requirement}"):
        prl.make(name)
