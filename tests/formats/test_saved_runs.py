"""Half-finished runs that were saved in an earlier format must load, act identically and resume."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from saved_jobs import ITERATION_COUNT, JOBS, compute_behavior, make_env, run_job

import purejaxrl as prl
from purejaxrl.experiments.storage.manifest import FORMAT

JOBS_BY_FORMAT = {1: list(JOBS), 2: ["user-agent", "a3c", "dqn", "sac", "alphazero"]}


@pytest.fixture(scope="module")
def saved_directories(tmp_path_factory):
    """The directory with the extracted archives of each format."""
    directories = {}
    for saved_format in JOBS_BY_FORMAT:
        directories[saved_format] = tmp_path_factory.mktemp(f"format-{saved_format}-")
        for path in Path(__file__).parent.glob(f"format-{saved_format}[.-]*"):
            with tarfile.open(path) as archive:
                archive.extractall(directories[saved_format], filter="data")
    return directories


def load_job(name, directory):
    if not name.startswith("user"):
        return prl.load(directory)
    agent, _ = JOBS[name]
    return prl.load(directory, agent=agent, env=make_env(name))


def assert_loads_and_resumes(name, directory, expected):
    paused = load_job(name, directory)
    assert (paused.status == "unfinished").all()
    np.testing.assert_array_equal(paused.scores, expected["scores"])
    behavior = compute_behavior(paused.policy(1), paused.setup().env)
    np.testing.assert_allclose(behavior, expected["behavior"], atol=1e-5)
    assert paused.state(1).iteration == ITERATION_COUNT // 2

    run_job(name, directory)
    resumed = load_job(name, directory)
    assert (resumed.status == "finished").all()
    assert json.loads((directory / "run.json").read_text())["format"] == FORMAT
    assert not list(directory.glob("data/record-*"))
    for key in expected:
        if key.startswith("metrics/"):
            actual = resumed.metrics[key.removeprefix("metrics/")]
            np.testing.assert_allclose(actual, expected[key], 2e-3, 1e-4, err_msg=key)
    # The second snapshot is the policy at the pause, so its checkpoint has the earlier format.
    snapshot = resumed.policy(1, snapshot=resumed.snapshots[1])
    np.testing.assert_array_equal(compute_behavior(snapshot, resumed.setup().env), behavior)


# XLA miscompiles AlphaZero's rating matches in the fast compilation mode.
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.shipped] * (x == "alphazero")) for x in JOBS]
)
def test_saved_run_loads_acts_and_resumes(name, saved_directories, tmp_path, subtests):
    # One test covers every format of a job, so that the formats share its compiled programs.
    for saved_format, root in saved_directories.items():
        if name in JOBS_BY_FORMAT[saved_format]:
            with subtests.test(saved_format=saved_format):
                directory = shutil.copytree(root / name, tmp_path / str(saved_format))
                assert_loads_and_resumes(name, directory, np.load(root / f"{name}.npz"))


def test_format_2_manifest_is_recovered_from_metrics_file(saved_directories, tmp_path):
    original = saved_directories[2] / "dqn"
    directory = shutil.copytree(original, tmp_path / "run")
    (directory / "run.json").unlink()
    assert prl.load(directory).metrics.identical(prl.load(original).metrics)
