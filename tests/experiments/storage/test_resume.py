import os
import shutil
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
from helpers.toy import (
    ENV,
    NOISY_AGENT,
    ToyAgent,
    assert_same_run,
    pause_at,
    read_directory,
    run_toy_agent,
)

import purejaxrl as prl
from purejaxrl.experiments.execution import training_loop
from purejaxrl.experiments.execution.chunked_evaluation import ChunkedEvaluation
from purejaxrl.experiments.storage import checkpoint_io

JOB = {
    "agent": NOISY_AGENT,
    "seeds": 2,
    "sweep": {"rate": [1, 3]},
    "eval_every": 16,
    "snapshot_every": 40,
    "episode_log": 3,
    "target_return": 90,
}


@pytest.fixture(scope="module")
def uninterrupted_run():
    return run_toy_agent(**JOB)


@pytest.fixture(scope="module")
def paused_directory(tmp_path_factory):
    """A directory that tests must not modify."""
    directory = tmp_path_factory.mktemp("paused")
    run_toy_agent(directory=directory, callback=pause_at(16))
    return directory


@pytest.mark.parametrize("schedule_options", [{}, {"max_parallel": 3}])
def test_resume_at_every_log_point_matches_uninterrupted_run(
    schedule_options, uninterrupted_run, tmp_path
):
    options = JOB | schedule_options | {"directory": tmp_path, "max_seconds": 0}
    pause_count = 0
    while ((run := run_toy_agent(**options)).status == "unfinished").any():
        pause_count += 1
    assert pause_count >= 9
    assert set(uninterrupted_run.status.values.ravel()) == {"finished", "target_return"}
    assert_same_run(run, uninterrupted_run)
    assert_same_run(prl.load(tmp_path), uninterrupted_run)


def test_resume_after_crash_at_any_step_of_save_matches_uninterrupted_run(
    uninterrupted_run, tmp_path, monkeypatch
):
    crash_directories, last_contents = [], None

    def copy_directory_before(function):
        def wrapper(*args):
            nonlocal last_contents
            if (contents := read_directory(tmp_path / "run")) != last_contents:
                last_contents, destination = contents, tmp_path / str(len(crash_directories))
                crash_directories.append(shutil.copytree(tmp_path / "run", destination))
            return function(*args)

        return wrapper

    run_toy_agent(**JOB, directory=tmp_path / "run", callback=pause_at(24))
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copy_directory_before(os.replace))
        patch.setattr(
            checkpoint_io, "write_arrays", copy_directory_before(checkpoint_io.write_arrays)
        )
        patch.setattr(
            checkpoint_io, "sync_directory", copy_directory_before(checkpoint_io.sync_directory)
        )
        run_toy_agent(**JOB, directory=tmp_path / "run", callback=pause_at(48))
    assert len(crash_directories) >= 8
    for directory in crash_directories:
        assert_same_run(run_toy_agent(**JOB, directory=directory), uninterrupted_run)
        assert not (directory / ".purejaxrl-staging").exists()


def test_run_saves_before_raising_callback_error(uninterrupted_run, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run_toy_agent(**JOB, directory=tmp_path, callback=lambda rows: pause_at(32)(rows) and 1 / 0)
    assert prl.load(tmp_path).env_steps.values.tolist() == [[32, 32]] * 2
    assert_same_run(run_toy_agent(**JOB, directory=tmp_path), uninterrupted_run)


def test_run_saves_before_raising_keyboard_interrupt(uninterrupted_run, tmp_path):
    def interrupt(rows):
        if pause_at(32)(rows):
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_toy_agent(**JOB, directory=tmp_path, callback=interrupt)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert prl.load(tmp_path).env_steps.values.tolist() == [[32, 32]] * 2
    assert_same_run(run_toy_agent(**JOB, directory=tmp_path), uninterrupted_run)


def test_ppo_resumes_exactly_after_sigkill_and_sigterm(tmp_path):
    def start_training(name, *flags):
        command = (
            "-m purejaxrl train ppo Pendulum-v1 --seeds 2 --env-steps 3e5 --torso.sizes 8 "
            "--num-epochs 2 --log-points 7 --eval-episodes 4"
        )
        arguments = [sys.executable, *command.split(), "--directory", tmp_path / name, *flags]
        return subprocess.Popen(arguments, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)})

    assert start_training("uninterrupted").wait(200) == 0
    directory = tmp_path / "interrupted"
    for signal_number in (signal.SIGKILL, signal.SIGTERM):
        old_files = set(directory.glob("data/metrics-*"))
        process = start_training("interrupted", "--checkpoint-seconds", "0")
        while set(directory.glob("data/metrics-*")) <= old_files:
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal_number)
        assert process.wait(60) == -signal_number
    assert prl.load(tmp_path / "interrupted").status.values.tolist() == ["unfinished"] * 2
    assert start_training("interrupted").wait(200) == 0
    assert_same_run(prl.load(tmp_path / "interrupted"), prl.load(tmp_path / "uninterrupted"))


def test_resume_of_finished_run_changes_no_file(tmp_path):
    first = run_toy_agent(directory=tmp_path)
    contents = read_directory(tmp_path)
    assert_same_run(run_toy_agent(ToyAgent(rate=1), 8e1, seeds=[0], directory=tmp_path), first)
    assert read_directory(tmp_path) == contents


def test_extend_sets_new_horizon_and_keeps_log_spacing(tmp_path):
    agent = ToyAgent(late_bonus=1.0)
    run_toy_agent(agent, directory=tmp_path, log_points=5)
    run = run_toy_agent(agent, 112, directory=tmp_path, log_points=5, extend=True)
    assert run.metrics.env_steps.values.tolist() == [16, 32, 48, 64, 80, 96, 112]
    assert run.policy().level == pytest.approx(14 + 45 / 10 + (10 + 11 + 12 + 13) / 14)
    assert run.status.item() == "finished"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": ToyAgent(rate=0.1)}, "agent.rate was 1.0 and is now 0.1"),
        ({"seeds": 2}, r"seeds was \[0\] and is now \[0, 1\]"),
        ({"eval_every": 8}, "eval_every was None and is now 8"),
        ({"env_steps": 160}, "env_steps was 80 and is now 160; set extend"),
        ({"env_steps": 160, "seeds": 2}, "env_steps was 80 and is now 160; seeds was"),
        ({"env_steps": 40, "extend": True}, "cannot decrease"),
        ({"env_steps": 83, "extend": True}, "adds no iteration"),
        ({"agent": ToyAgent(rate=0.1), "force": "False"}, "force must be True or False"),
        ({"env_steps": 160, "extend": "no"}, "extend must be True or False"),
        ({"seeds": 2, "force": True}, "force cannot change the seeds"),
    ],
)
def test_resume_rejects_changed_settings(options, message, paused_directory):
    contents = read_directory(paused_directory)
    with pytest.raises(prl.ConfigError, match=message):
        run_toy_agent(directory=paused_directory, **options)
    assert read_directory(paused_directory) == contents


def test_force_resumes_with_new_settings(tmp_path):
    run_toy_agent(directory=tmp_path, callback=pause_at(16))
    run = run_toy_agent(ToyAgent(rate=2), directory=tmp_path, force=True)
    assert run.policy().level == 2 + 8 * 2
    settings = prl.load(tmp_path).settings
    assert settings["agent"]["fields"]["rate"] == 2
    changes = ["agent.rate was 1.0 and is now 2"]
    assert settings["forced_changes"] == [{"env_steps": 16, "changes": changes}]
    with pytest.raises(prl.ConfigError, match=r"force has no effect.*rate was 2 and is now 3"):
        run_toy_agent(ToyAgent(rate=3), directory=tmp_path, force=True)


def test_init_from_resumes_after_source_is_deleted(tmp_path):
    run_toy_agent(directory=tmp_path / "first")
    options = {"init_from": tmp_path / "first", "directory": tmp_path / "second"}
    run_toy_agent(**options, callback=pause_at(16))
    shutil.rmtree(tmp_path / "first")
    assert run_toy_agent(**options).policy().level == 20
    with pytest.raises(prl.ConfigError, match=r"init_from was \.\./first"):
        run_toy_agent(**options | {"init_from": tmp_path / "other"})


def test_moved_directory_resumes_only_with_same_source(tmp_path):
    for name in ("source", "other/source"):
        run_toy_agent(directory=tmp_path / name)
    run_toy_agent(init_from=tmp_path / "source", directory=tmp_path / "run", callback=pause_at(16))
    moved = (tmp_path / "run").rename(tmp_path / "other" / "run")
    shutil.rmtree(tmp_path / "other/source")
    run_toy_agent(directory=tmp_path / "third" / "source")
    with pytest.raises(prl.ConfigError, match="init_from was"):
        run_toy_agent(init_from=tmp_path / "third" / "source", directory=moved)
    assert run_toy_agent(init_from=tmp_path / "source", directory=moved).policy().level == 20


@pytest.mark.parametrize(("eval_every", "best_level"), [(None, 5), (40, 10)])
def test_extend_updates_best_policy(eval_every, best_level, tmp_path):
    options = {"directory": tmp_path, "eval_every": eval_every}
    run_toy_agent(ToyAgent(peak=10), **options)
    run = run_toy_agent(ToyAgent(peak=10), 120, **options, extend=True)
    assert (run.policy().level, run.policy(best=True).level) == (5, best_level)


def test_run_saves_before_final_evaluation(tmp_path):
    def copy_and_fail(*args):
        shutil.copytree(tmp_path / "run", tmp_path / "killed", dirs_exist_ok=True)
        raise MemoryError

    job = JOB | {"eval_every": None}
    with (
        mock.patch.object(training_loop.TrainingLoop, "_run_scoring_round", copy_and_fail),
        pytest.raises(MemoryError),
    ):
        run_toy_agent(**job, directory=tmp_path / "run")
    expected, saved = run_toy_agent(**job), prl.load(tmp_path / "killed")
    assert saved.env_steps.identical(expected.env_steps)
    assert (saved.status == "unfinished").all()
    assert_same_run(run_toy_agent(**job, directory=tmp_path / "killed"), expected)


def test_resume_completes_interrupted_evaluation(tmp_path, monkeypatch):
    env = prl.make(ENV, max_steps_in_episode=100)  # several chunks
    options = {"eval_every": 16, "snapshot_every": 16, "seeds": 2, "progress": False}
    expected = prl.run(NOISY_AGENT, env, 80, **options)
    monkeypatch.setattr(training_loop, "EVALUATION_ROUND_SECONDS", 0)
    assert_same_run(prl.run(NOISY_AGENT, env, 80, **options), expected)
    for _ in range(2):
        paused = prl.run(NOISY_AGENT, env, 80, directory=tmp_path, max_seconds=0, **options)
    assert paused.env_steps.values.tolist() == [16, 16]
    assert len(paused.table()) == 2  # the second log point waits for its evaluation
    assert_same_run(prl.run(NOISY_AGENT, env, 80, directory=tmp_path, **options), expected)


def test_logger_receives_rows_before_interrupted_evaluation(tmp_path):
    def interrupt(evaluation, deadline):
        signal.raise_signal(signal.SIGINT)

    logger, steps = prl.Logger(), []
    logger.write = lambda rows: steps.extend(rows.index.get_level_values("env_steps"))
    options = {"directory": tmp_path, "eval_every": 80, "loggers": [logger]}
    handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        with mock.patch.object(ChunkedEvaluation, "advance", interrupt):
            run_toy_agent(**options)
    finally:
        signal.signal(signal.SIGINT, handler)
    run_toy_agent(**options)
    assert steps == list(range(8, 81, 8))


@pytest.mark.parametrize("eval_every", [None, 8])
@pytest.mark.parametrize("cause", ["signal", "max_seconds"])
def test_interrupted_endless_evaluation_keeps_training_progress(
    cause, eval_every, tmp_path, monkeypatch
):
    advance = ChunkedEvaluation.advance

    def interrupt_and_advance(evaluation, deadline):
        if cause == "signal":
            signal.raise_signal(signal.SIGINT)
        return advance(evaluation, deadline)

    monkeypatch.setattr(ChunkedEvaluation, "advance", interrupt_and_advance)
    monkeypatch.setattr(training_loop, "EVALUATION_ROUND_SECONDS", 0.01)
    monkeypatch.setattr("purejaxrl.experiments.run.MIN_SCORING_SECONDS", 0.01)
    options = {"max_seconds": 0 if cause == "max_seconds" else None, "eval_every": eval_every}
    env, signals = prl.make(ENV, max_steps_in_episode=1e9), []
    handler = signal.signal(signal.SIGINT, lambda number, _: signals.append(number))
    try:
        prl.run(NOISY_AGENT, env, 8, directory=tmp_path, progress=False, **options)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert signals == [signal.SIGINT] * (cause == "signal")
    saved = prl.load(tmp_path)
    assert (saved.env_steps.item(), saved.status.item()) == (8, "unfinished")


@pytest.mark.parametrize("force", [False, True])
def test_resume_rejects_reordered_or_renamed_sweep(force, tmp_path):
    run_toy_agent(directory=tmp_path, sweep={"rate": [1, 2], "peak": [3, 4]})
    with pytest.raises(prl.ConfigError, match="in the order rate, peak"):
        run_toy_agent(directory=tmp_path, sweep={"peak": [3, 4], "rate": [1, 2]}, force=force)
    with pytest.raises(prl.ConfigError, match="sweep"):
        run_toy_agent(directory=tmp_path, sweep={"rate": [1, 2], "noise": [3, 4]}, force=force)


class KeyReplacingAgent(ToyAgent):
    def update(self, env, state, batch, key):
        return super().update(env, state.replace(key=key), batch, key)


def test_resume_is_exact_when_agent_replaces_its_key(tmp_path):
    agent = KeyReplacingAgent(noise=1)
    run_toy_agent(agent, directory=tmp_path, callback=pause_at(24))
    assert_same_run(run_toy_agent(agent, directory=tmp_path), run_toy_agent(agent))
