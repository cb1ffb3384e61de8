import contextlib
import errno
import json
import os
import pickle
import random
import resource
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from helpers.toy import (
    ENV,
    NOISY_AGENT,
    ToyAgent,
    ToyEnv,
    assert_same_run,
    pause_at,
    read_directory,
    run_toy_agent,
)

import purejaxrl as prl
from purejaxrl.experiments.execution.distributed import ProcessGroup
from purejaxrl.experiments.storage import checkpoint_io, run_directory
from purejaxrl.experiments.storage.checkpoint_cache import (
    CheckpointCache,
    CheckpointKey,
    copy_batch_rows,
)
from purejaxrl.experiments.storage.directory_writer import DirectoryWriter
from purejaxrl.experiments.storage.manifest import FORMAT
from purejaxrl.experiments.storage.metrics_table import MetricsTable
from purejaxrl.experiments.storage.run_directory import RunDirectory

# Saved by the command in docs/run-directory.md. It must never be saved again.
FORMAT_1_DIRECTORY = Path(__file__).with_name("format-1")
DIRECTORY_NAME = "a rün [1, 2]*"


@pytest.fixture(scope="module")
def uninterrupted_run():
    return run_toy_agent(NOISY_AGENT)


@pytest.fixture(scope="module")
def original_paused_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paused") / DIRECTORY_NAME
    run_toy_agent(NOISY_AGENT, directory=directory, callback=pause_at(24))
    return directory


@pytest.fixture
def paused_directory(original_paused_directory, tmp_path):
    return shutil.copytree(original_paused_directory, tmp_path / DIRECTORY_NAME)


@pytest.fixture
def format_1_directory(tmp_path):
    return shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "run")


def resume_run(directory, **options):
    return run_toy_agent(NOISY_AGENT, directory=directory, **options)


def assert_resume_fails(directory, message):
    """Asserts that a resume raises `StorageError` and changes no file."""
    contents = read_directory(directory)
    with pytest.raises(prl.StorageError, match=message):
        resume_run(directory)
    assert read_directory(directory) == contents


@contextlib.contextmanager
def open_writer(path):
    with contextlib.closing(DirectoryWriter(RunDirectory(path), ProcessGroup())) as writer:
        writer.open()
        yield writer


def read_manifest(directory):
    return json.loads((directory / "run.json").read_text())


def edit_manifest(directory, old, new):
    path = directory / "run.json"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_format_1_sweep_loads_and_extends(format_1_directory):
    run = prl.load(FORMAT_1_DIRECTORY)
    assert run.metrics.episode_return.shape == (2, 2, 4)
    np.testing.assert_allclose(
        run.scores.values.ravel(), [-127.8166, -85.4287, -131.5348, -67.1419], 1e-5
    )
    assert len(run.episodes) == 8
    agent, env = run.setup(learning_rate=0.01)
    assert (agent.torso, env.params.g) == (prl.MLP((4,), "relu"), 9.0)
    kinds = ({}, {"best": True}, {"snapshot": 400})
    values = [run.policy(1, learning_rate=0.01, **kind).value(np.ones(3)) for kind in kinds]
    np.testing.assert_allclose(values, [-69.4367, -69.4367, -6.5083], 1e-4)
    assert run.state(1, learning_rate=0.01).iteration == 8

    options = run.settings["run_options"] | {"seeds": 2, "sweep": {"learning_rate": [0.001, 0.01]}}
    options |= {"directory": format_1_directory, "extend": True, "progress": False}
    base_agent = agent.replace(learning_rate=run.settings["agent"]["fields"]["learning_rate"])
    extended = prl.run(base_agent, env, 1000, **options)
    assert extended.metrics.isel(env_steps=slice(4)).identical(run.metrics)
    assert extended.state(1, learning_rate=0.01).iteration == 10


def test_format_1_checkpoint_checksum_is_verified(format_1_directory):
    edit_manifest(format_1_directory, '"crc32": ', '"crc32": -')
    with pytest.raises(prl.StorageError, match=r"its CRC-32 is \d+, expected -\d+"):
        prl.load(format_1_directory).policy(learning_rate=0.01)


def test_upgraded_manifest_reads_metrics_file_of_earlier_format(format_1_directory):
    saved = prl.load(FORMAT_1_DIRECTORY)
    with open_writer(format_1_directory) as writer:
        writer.set_metadata(saved.settings, {"logger_id": "a"})
    manifest = read_manifest(format_1_directory)
    assert (manifest["format"], manifest["metrics_file"]) == (FORMAT, "record-4549bf919992.npz")
    assert_same_run(prl.load(format_1_directory), saved)


def test_save_writes_the_documented_names(paused_directory):
    """A change to any of these names needs a new format and a migration."""
    manifest = read_manifest(paused_directory)
    assert manifest["format"] == 3
    assert manifest.keys() == set(
        "format id versions settings sweep_names metrics_file checkpoints logger_state".split()
    )
    assert manifest["settings"].keys() == set(
        "agent env sweep axes env_steps run_options init_from init_from_id forced_changes "
        "fixed_settings".split()
    )
    arrays = checkpoint_io.read_arrays(paused_directory / "data" / manifest["metrics_file"])
    assert arrays.keys() == set(
        "log_env_steps steps_per_iteration log_iterations iterations status metric_names "
        "metric_accumulators accumulator_remainders eval_return scores best_scores episodes "
        "awaits_evaluation awaits_score manifest".split()
    )
    assert arrays["log_env_steps"].tolist() == list(range(8, 81, 8))
    assert (arrays["steps_per_iteration"].item(), arrays["iterations"].item()) == (8, 3)


def test_resume_parses_manifest_once(paused_directory):
    parse = mock.Mock(wraps=run_directory.parse_manifest)
    with mock.patch.object(run_directory, "parse_manifest", parse):
        resume_run(paused_directory)
    assert parse.call_count == 1


def test_writer_reads_save_made_before_it_acquired_the_lock(paused_directory):
    directory = RunDirectory(paused_directory)
    directory.read()
    resume_run(paused_directory, callback=pause_at(48))
    with contextlib.closing(DirectoryWriter(directory, ProcessGroup())) as writer:
        writer.open()
        assert directory.read_metrics_table().iterations.item() == 6


def test_load_needs_user_code_only_for_checkpoints(paused_directory):
    run = prl.load(paused_directory)
    table = pd.read_csv(paused_directory / "metrics.csv")
    assert table.episode_return.values == pytest.approx(run.metrics.episode_return[0, :3].values)
    with pytest.raises(prl.ConfigError, match=f"uses {ToyAgent.__name__}, .*directory, agent="):
        run.policy()
    with pytest.raises(prl.ConfigError, match=f"uses {ToyEnv.__name__}, .*directory, env="):
        prl.load(paused_directory, agent=NOISY_AGENT).policy()
    policy = prl.load(paused_directory, agent=NOISY_AGENT, env=ENV).policy()
    assert 4 * policy.level == pytest.approx(run.scores[0])


def test_load_rejects_different_agent(paused_directory):
    agent = NOISY_AGENT.replace(num_envs=3)
    with pytest.raises(prl.ConfigError, match=r"agent.num_envs was 2 and is now 3.*set force"):
        prl.load(paused_directory, agent=agent, env=ENV)
    with pytest.raises(prl.ConfigError, match=r"is \w+\[2\], expected \w+\[3\]"):
        prl.load(paused_directory, agent=agent, env=ENV, force=True).state()


def test_load_rejects_different_sweep(tmp_path):
    run_toy_agent(directory=tmp_path, sweep={"rate": [1, 2], "peak": [50, 60]})
    with pytest.raises(prl.ConfigError, match=r"sweep.rate was \[1, 2\] and is now \[3, 4\]"):
        prl.load(tmp_path, sweep={"rate": [3, 4], "peak": [50, 60]})
    run = prl.load(tmp_path, agent=ToyAgent(), env=ENV, sweep={"peak": [50, 60], "rate": [1, 2]})
    assert run.setup(rate=1, peak=60).agent == ToyAgent(rate=1, peak=60)


def test_lock_rejects_second_writer_but_not_reader(paused_directory):
    with open_writer(paused_directory):
        message = r"another process is writing.*if none is, delete .*\.lock"
        assert_resume_fails(paused_directory, message)
        assert prl.load(paused_directory).env_steps.item() == 24


def test_run_does_not_modify_unrelated_directory(tmp_path):
    (tmp_path / ".notes").write_text("user data")
    assert_resume_fails(tmp_path, "not a run directory")
    with pytest.raises(prl.StorageError, match="cannot save to"):
        run_toy_agent(directory=tmp_path / ".notes")
    with pytest.raises(prl.StorageError, match="not a run directory"):
        prl.load(tmp_path / "absent")


def test_resume_rejects_newer_format(paused_directory):
    edit_manifest(paused_directory, f'"format": {FORMAT}', f'"format": {FORMAT + 1}')
    assert_resume_fails(paused_directory, f"has format {FORMAT + 1}.*upgrade purejaxrl")


@pytest.mark.parametrize("prefix", ["metrics", "state"])
def test_resume_names_and_keeps_corrupt_file(prefix, paused_directory):
    (path,) = paused_directory.glob(f"data/{prefix}-*")
    path.write_bytes(path.read_bytes()[:-20])
    assert_resume_fails(paused_directory, f"{path.name} is corrupt")


def test_metrics_load_despite_checkpoint_checksum_mismatch(paused_directory):
    (path,) = paused_directory.glob("data/state-*")
    with zipfile.ZipFile(path) as archive:
        checksum = archive.getinfo("level.npy").CRC.to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(checksum, bytes(4)))
    assert_resume_fails(paused_directory, "Bad CRC-32")
    assert prl.load(paused_directory).metrics.episode_return.count() == 3


@pytest.mark.parametrize("max_file_bytes", [50, 1000])
def test_failed_save_keeps_previous_save(max_file_bytes, paused_directory, uninterrupted_run):
    contents, limits = read_directory(paused_directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(prl.StorageError, match=r"cannot save to .*File too large"):
            resume_run(paused_directory)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_directory(paused_directory) == contents
    assert_same_run(resume_run(paused_directory), uninterrupted_run)


def test_save_reports_full_disk_and_logs_nothing(paused_directory, caplog):
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "")):
        message = "No space left on device; the previous save is intact"
        assert_resume_fails(paused_directory, message)
    resume_run(paused_directory)
    assert caplog.text == ""


def test_manifest_accepts_byte_order_mark_and_crlf(paused_directory, uninterrupted_run):
    path = paused_directory / "run.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_same_run(resume_run(paused_directory), uninterrupted_run)


def test_load_rejects_unlisted_types_pickles_and_outside_paths(paused_directory):
    edit_manifest(paused_directory, f'"type": "{ToyAgent.__name__}"', '"type": "os.system"')
    with pytest.raises(prl.ConfigError, match=r"uses os\.system, which cannot be rebuilt"):
        prl.load(paused_directory).policy()
    (metrics_path,) = paused_directory.glob("data/metrics-*")
    metrics_path.write_bytes(pickle.dumps({}))
    with pytest.raises(prl.StorageError, match="pickle"):
        prl.load(paused_directory)
    edit_manifest(paused_directory, metrics_path.name, "../../other")
    with pytest.raises(prl.StorageError, match="not part of a run"):
        prl.load(paused_directory)


def test_checkpoint_round_trip_preserves_paths_shapes_and_dtypes(tmp_path):
    tree = {
        "a.b/c": np.zeros((2, 0, 3), np.int8),
        "flag": np.array([True, False]),
        "half": np.asarray([[1.5], [2.5]], jax.numpy.bfloat16),
    }
    cache = CheckpointCache()
    cache.put("state", [0, 1], copy_batch_rows(tree, [0, 1], np.asarray), to_save=True)
    with open_writer(tmp_path) as writer:
        writer.set_metadata({"axes": {"labels": {}}}, {})
        writer.save(MetricsTable.create(np.ones(2, int), [], 1, 1, 0), cache)
    arrays = writer.directory.read_checkpoint(CheckpointKey("state", 1))
    assert arrays.keys() == tree.keys()
    for path, array in arrays.items():
        np.testing.assert_array_equal(array, tree[path][1], strict=True)


def test_save_keeps_no_outdated_states_when_runs_end_early(tmp_path):
    options = {"target_return": 15, "checkpoint_seconds": 0, "callback": lambda _: False}
    run_toy_agent(directory=tmp_path, sweep={"rate": [0.5, 1, 2, 4]}, **options)
    files = read_manifest(tmp_path)["checkpoints"].values()
    runs = [run for info in files if info["kind"] == "state" for run in info["runs"]]
    assert sorted(runs) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["a\\b", os.fsdecode(b"caf\xe9")])
def test_directory_name_may_contain_any_byte(name, tmp_path):
    run_toy_agent(directory=tmp_path / name)
    run_toy_agent(directory=tmp_path / "next", init_from=tmp_path / name)
    assert prl.load(tmp_path / "next").scores.item() == 80


@pytest.mark.parametrize("url", ["gs://bucket/a", Path("S3://bucket/a"), "file:///a"])
def test_path_arguments_reject_urls(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = [
        lambda: run_toy_agent(directory=url),
        lambda: run_toy_agent(init_from=url),
        lambda: prl.load(url),
        lambda: prl.compare({"a": NOISY_AGENT}, [ENV], 80, directory=url),
        lambda: prl.CSVLogger(url),
        lambda: prl.TensorBoardLogger(url),
        lambda: prl.DilemmaView(path=f"{url}.png"),
    ]
    for call in calls:
        with pytest.raises(prl.ConfigError, match="must be a local path, got the URL"):
            call()
    assert not list(tmp_path.iterdir())


def test_save_deletes_only_files_of_previous_save(paused_directory):
    names = "backup-202701072008/notes.txt", "state-0123456789ab.npz", "metrics-0123456789ab.npz"
    paths = [paused_directory / "data" / name for name in names]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("user data")
    resume_run(paused_directory)
    assert [path.read_text() for path in paths] == ["user data"] * 3
    assert len(list(paused_directory.glob("data/state-*"))) == 2


def test_save_syncs_files_and_directories_before_deleting(paused_directory, monkeypatch):
    events = []

    def record_calls(owner, name, format_event):
        function = getattr(owner, name)

        def wrapper(*args, **options):
            events.append(format_event(*args))
            return function(*args, **options)

        monkeypatch.setattr(owner, name, wrapper)

    def get_prefix(path):
        return path.name.split("-")[0]

    record_calls(checkpoint_io, "write_file", lambda path, _: f"write {get_prefix(path)}")
    record_calls(checkpoint_io, "sync_directory", lambda path: f"sync {path.name}")
    record_calls(os, "replace", lambda _, path: f"publish {get_prefix(path)}")
    record_calls(Path, "unlink", lambda path: f"delete {get_prefix(path)}")
    resume_run(paused_directory)
    expected = ["write state", "publish state", "sync data", "publish run.json", "delete state"]
    assert sorted(expected, key=events.index) == expected
    assert events[events.index("publish run.json") + 1] == f"sync {DIRECTORY_NAME}"


def test_save_follows_renamed_directory(tmp_path, uninterrupted_run):
    directory, second_job_contents = tmp_path / "a", {}

    def rename_and_reuse(rows):
        if not second_job_contents:
            directory.rename(tmp_path / "renamed")
            run_toy_agent(seeds=[7], directory=directory)
            second_job_contents.update(read_directory(directory))

    run = run_toy_agent(NOISY_AGENT, directory=directory, callback=rename_and_reuse)
    assert read_directory(directory) == second_job_contents
    assert run.directory == tmp_path / "renamed"
    assert_same_run(prl.load(tmp_path / "renamed"), uninterrupted_run)


def test_save_fails_if_another_run_replaced_the_directory(tmp_path):
    directory, second_job_contents = tmp_path / "a", {}

    def delete_and_reuse(rows):
        if not second_job_contents:
            shutil.rmtree(directory)
            run_toy_agent(seeds=[7], directory=directory)
            second_job_contents.update(read_directory(directory))

    with pytest.raises(prl.StorageError, match="deleted, overwritten or moved"):
        run_toy_agent(NOISY_AGENT, directory=directory, callback=delete_and_reuse)
    assert read_directory(directory) == second_job_contents


@pytest.mark.parametrize("corruption", ["outdated", "truncated", "absent"])
def test_manifest_is_recovered_from_metrics_file(corruption, paused_directory, uninterrupted_run):
    path = paused_directory / "run.json"
    old_content = path.read_bytes()
    resume_run(paused_directory, callback=pause_at(48))
    path.write_bytes(old_content if corruption == "outdated" else old_content[:-20])
    if corruption == "absent":
        path.unlink()
    assert prl.load(paused_directory).env_steps.item() == 48
    assert_same_run(resume_run(paused_directory), uninterrupted_run)
    (metrics_path,) = paused_directory.glob("data/metrics-*")
    assert read_manifest(paused_directory)["metrics_file"] == metrics_path.name


def test_resume_of_restored_backup_keeps_newer_files(
    paused_directory, original_paused_directory, uninterrupted_run
):
    resume_run(paused_directory, callback=pause_at(48))
    newer_files = read_directory(paused_directory / "data")
    shutil.copytree(original_paused_directory, paused_directory, dirs_exist_ok=True)
    assert_same_run(resume_run(paused_directory), uninterrupted_run)
    assert newer_files.items() <= read_directory(paused_directory / "data").items()


def test_resume_requires_states_but_not_snapshots(tmp_path, uninterrupted_run):
    options = {"directory": tmp_path / "run", "snapshot_every": 8}
    run_toy_agent(NOISY_AGENT, **options, callback=pause_at(24))
    for path in tmp_path.glob("run/data/snapshot-*"):
        path.unlink()
    (state_path,) = tmp_path.glob("run/data/state-*")
    state_path.rename(tmp_path / "state")
    with pytest.raises(prl.StorageError, match=f"data/ lacks {state_path.name}"):
        resume_run(**options)
    (tmp_path / "state").rename(state_path)
    assert resume_run(**options).scores.item() == uninterrupted_run.scores.item()


def test_labels_and_arrays_are_independent_of_json_key_order(tmp_path):
    sweep = {"rate": [1, 2], "peak": [3, 50]}
    run = run_toy_agent(directory=tmp_path, sweep=sweep, callback=pause_at(48))
    (tmp_path / "run.json").write_text(json.dumps(read_manifest(tmp_path), sort_keys=True))
    assert prl.load(tmp_path).scores.identical(run.scores)
    assert_same_run(run_toy_agent(directory=tmp_path, sweep=sweep), run_toy_agent(sweep=sweep))


def test_missing_manifest_field_equals_its_default(paused_directory, uninterrupted_run):
    manifest = read_manifest(paused_directory)
    settings = manifest["settings"]
    del settings["agent"]["fields"]["peak"], settings["run_options"]["max_episodes"]
    del settings["env"]["fields"]["params"]["fields"]["max_steps_in_episode"]
    del manifest["logger_state"]
    (paused_directory / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(prl.ConfigError, match=r"agent.peak was 1000000000.0 and is now 5"):
        run_toy_agent(NOISY_AGENT.replace(peak=5), directory=paused_directory)
    assert_same_run(resume_run(paused_directory), uninterrupted_run)


def iterate_json_entries(node):
    """Yields each container in a JSON value with each of its keys."""
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from iterate_json_entries(node[key])


@pytest.mark.parametrize("saved_format", [1, FORMAT])
def test_edited_manifest_loads_or_raises_config_error(saved_format, format_1_directory):
    directory = format_1_directory
    if saved_format == FORMAT:
        saved = prl.load(directory)
        with open_writer(directory) as writer:
            writer.set_metadata(saved.settings, {})
            writer.save(saved.metrics_table, CheckpointCache())
    text, generator = (directory / "run.json").read_text(), random.Random(saved_format)
    values = [None, True, -1, 0, 2.5, 10**30, float("nan"), "", "x", [], [[]], {}, {"type": 1}]
    outcomes = set()
    for _ in range(int(os.environ.get("PROPERTY_EXAMPLES", 60))):
        manifest = json.loads(text)
        entries = iterate_json_entries(manifest)
        container, key = generator.choice([(x, key) for x, key in entries if "/" not in str(key)])
        container[key] = generator.choice(values)
        if generator.random() < 0.2:
            del container[key]
        (directory / "run.json").write_text(json.dumps(manifest))
        try:
            run = prl.load(directory)
            assert "score" in repr(run)
            assert len(run.table()) == 16
            run.setup(learning_rate=0.01)
            run.checkpoint_cache.get("policy", 0), run.accepted(learning_rate=0.01), run.snapshots
            outcomes.add("loaded")
        except prl.ConfigError:
            outcomes.add("rejected")
    assert outcomes == {"loaded", "rejected"}
