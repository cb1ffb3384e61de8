from unittest import mock

import numpy as np
import pytest
from helpers.toy import ENV, ToyAgent

import purejaxrl as prl

AGENTS = {"slow": ToyAgent(rate=1), "../fast": ToyAgent(rate=2), "diverging": ToyAgent(rate=2e38)}
ENVS = {"one": ENV, "ten": prl.make(ENV, reward_scale=10.0)}


def run_study(agents=AGENTS, **options):
    return prl.compare(agents, ENVS, {"one": 80, "ten": 40}, seeds=2, progress=False, **options)


def test_study_statistics_match_closed_form(tmp_path):
    study = run_study(directory=tmp_path / "study", bounds={"one": (0, 100), "ten": (0, 400)})
    np.testing.assert_array_equal(study.scores[..., 0], [[40, 200], [80, 400], [np.nan] * 2])
    np.testing.assert_allclose(study.normalized_scores[..., 0], [[0.4, 0.5], [0.8, 1], [0, 0]])
    summary = study.summary()
    assert summary.iqm.tolist() == pytest.approx([0.45, 0.9, 0])
    assert summary.diverged.tolist() == [0, 0, 4]
    assert summary.ten.tolist() == pytest.approx([200, 400, 0])
    assert study.improvement().probability["../fast", "slow"] == 1
    assert study.profiles([0.45])["share"].values.ravel().tolist() == [0.5, 1, 0]
    assert [path.name for path in tmp_path.iterdir()] == ["study"]
    assert prl.load(study.runs["../fast"]["ten"].directory).scores.values.tolist() == [400, 400]

    interval_axes, profile_axes = study.plot().axes
    assert interval_axes.collections[1].get_offsets()[:, 0].tolist() == pytest.approx(
        [0.45, 0.9, 0]
    )
    assert len(profile_axes.lines) == 3
    assert [axes.get_title() for axes in study.plot_curves().axes] == ["one", "ten"]


def test_default_bounds_span_random_policy_to_best_run():
    study = run_study({name: AGENTS[name] for name in ("slow", "../fast")})
    assert study.bounds["one"] == pytest.approx((0, 80), abs=0.4)
    np.testing.assert_allclose(study.normalized_scores[..., 0], [[0.5, 0.5], [1, 1]], atol=0.01)


def test_compare_evicts_compilation_cache_for_each_pair_and_random_policy(monkeypatch):
    evict = mock.Mock()
    for module in ("compare", "execution.training_loop"):
        monkeypatch.setattr(f"purejaxrl.experiments.{module}.evict_compilation_cache", evict)
    run_study()
    assert evict.call_count == len(AGENTS) * len(ENVS) + len(ENVS)


def test_compare_validates_all_pairs_before_training(tmp_path):
    with pytest.raises(prl.ConfigError, match="less than one iteration"):
        run_study({"valid": ToyAgent(), "too_many_envs": ToyAgent(num_envs=11)}, directory=tmp_path)
    assert not list(tmp_path.iterdir())


def test_paused_study_reports_unfinished_and_resumes(tmp_path):
    paused = run_study(directory=tmp_path, max_seconds=0)
    assert "unfinished" in repr(paused)
    with pytest.raises(prl.ConfigError, match="unfinished"):
        paused.summary()
    assert run_study(directory=tmp_path).summary().equals(run_study().summary())
