import io
import json
import sys
import time

import nbclient
import nbformat
import pandas as pd
import pytest
from helpers.toy import pause_at, run_toy_agent
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import purejaxrl as prl
from purejaxrl.experiments.reporting.loggers import format_csv

EXPECTED_RETURNS = [4 * level for level in range(10)]


def test_csv_logger_writes_each_row_once_across_resume(tmp_path):
    options = {"directory": tmp_path / "run", "loggers": [prl.CSVLogger(tmp_path / "a/log.csv")]}
    run_toy_agent(**options, callback=pause_at(24))
    assert len(pd.read_csv(tmp_path / "a/log.csv")) == 3
    run_toy_agent(**options)
    assert pd.read_csv(tmp_path / "a/log.csv").episode_return.tolist() == EXPECTED_RETURNS


def test_csv_logger_never_overwrites_another_file(tmp_path):
    path = tmp_path / "log.csv"
    options = {"directory": tmp_path / "run", "loggers": [prl.CSVLogger(path)]}

    def assert_rejected():
        before = path.read_bytes()
        with pytest.raises(prl.ConfigError, match="exists and is not this run's log"):
            run_toy_agent(**options)
        assert path.read_bytes() == before
        path.unlink()

    for content in (b"name,grade\nAda,1\n", b"\n\nnotes", b"\xff\0" * 99_999):
        path.write_bytes(content)
        assert_rejected()
    for _ in range(2):  # before this run's first save, and after it
        run_toy_agent(seeds=2, loggers=options["loggers"])  # whose rows include this run's
        assert_rejected()
        run_toy_agent(directory=options["directory"], callback=pause_at(24))
    with pytest.raises(prl.ConfigError, match="is not this run's log"):
        run_toy_agent(loggers=[prl.CSVLogger(tmp_path)])


def test_csv_logger_in_run_directory_tolerates_failed_start_and_rename(tmp_path):
    def rename_directory(rows):
        if directory.exists():
            directory.rename(tmp_path / "renamed")

    directory, failing_logger = tmp_path / "run", prl.Logger()
    failing_logger.open = lambda run: 1 / 0
    with pytest.raises(ZeroDivisionError):
        run_toy_agent(
            directory=directory, loggers=[prl.CSVLogger(directory / "log.csv"), failing_logger]
        )
    run_toy_agent(
        directory=directory,
        loggers=[prl.CSVLogger(directory / "log.csv")],
        callback=rename_directory,
    )
    assert pd.read_csv(tmp_path / "renamed/log.csv").episode_return.tolist() == EXPECTED_RETURNS


def test_csv_logger_resumes_after_kill_before_first_save(tmp_path):
    class SimulatedKill(BaseException):
        pass

    def simulate_kill(rows):
        raise SimulatedKill

    options = {"directory": tmp_path / "run", "loggers": [prl.CSVLogger(tmp_path / "log.csv")]}
    with pytest.raises(SimulatedKill):
        run_toy_agent(**options, callback=simulate_kill)
    run_toy_agent(**options)
    assert pd.read_csv(tmp_path / "log.csv").episode_return.tolist() == EXPECTED_RETURNS


def test_format_csv_escapes_spreadsheet_formulas():
    index = pd.MultiIndex.from_tuples([("=1+1", -2.0), ("-A1", -3.0)], names=["mode", "gain"])
    text = format_csv(pd.DataFrame({"@x": [-1, 1]}, index))
    assert text.splitlines() == ["mode,gain,'@x", "'=1+1,-2.0,-1", "'-A1,-3.0,1"]


def test_tensorboard_logger_writes_events_per_run(tmp_path):
    run_toy_agent(
        seeds=2, sweep={"env.reward_scale": [1, 2]}, loggers=[prl.TensorBoardLogger(tmp_path)]
    )
    events = (
        EventAccumulator(str(tmp_path / "env.reward_scale=2,seed=1"))
        .Reload()
        .Scalars("episode_return")
    )
    assert [event.step for event in events] == list(range(8, 81, 8))
    assert [event.value / 2 for event in events] == EXPECTED_RETURNS


def test_wandb_logger_resumes_its_run_and_leaves_user_run_open(tmp_path, monkeypatch):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    logger = prl.WandbLogger(mode="offline", dir=tmp_path)
    options = {"directory": tmp_path / "run", "loggers": [logger]}
    with wandb.init(mode="offline", dir=tmp_path / "user") as user_run:
        run_id = run_toy_agent(**options, callback=pause_at(24)).logger_state["wandb_id"]
        assert wandb.run is user_run
        user_run.log({"still_open": 1})  # a finished run would raise
    time.sleep(1)  # an offline run's directory is named by the second
    run_toy_agent(**options)
    items = []
    for path in sorted(tmp_path.glob(f"wandb/offline-*/run-{run_id}.wandb")):
        log = io.BytesIO(path.read_bytes()[7:])
        while header := log.read(7):  # a checksum, a length and a kind before each record
            items += Record.FromString(log.read(int.from_bytes(header[4:6], "little"))).history.item
    key = ["episode_return/seed=0"]
    returns = [json.loads(item.value_json) for item in items if list(item.nested_key) == key]
    assert returns == EXPECTED_RETURNS


def test_wandb_logger_reports_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(prl.ConfigError, match="pip install wandb"):
        prl.WandbLogger()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_bar_on_terminal_and_lines_otherwise(is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    run_toy_agent(seeds=2, progress=True)
    output = capsys.readouterr().err
    assert ("\r" in output) == is_terminal
    for expected in (
        "ToyAgent on ToyEnv: 100%",
        "100%" if is_terminal else "160/160 steps",
        "steps/s",
        "left",
        "return 36",
    ):
        assert expected in output.splitlines()[-1]


def test_progress_shows_live_curve_in_notebook(tmp_path, request):
    sources = [
        "from helpers.toy import run_toy_agent\n"
        f"run = run_toy_agent(progress=True, eval_episodes=0, directory={str(tmp_path)!r})",
        "run.plot()",
        "run.state().level.item()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.execute(notebook, cwd=str(request.config.rootpath / "tests"), timeout=200)
    live_plot, final_plot, level = (
        next(output["data"] for output in cell.outputs if "data" in output)
        for cell in notebook.cells
    )
    assert "image/png" in live_plot
    assert "image/png" in final_plot
    assert level == {"text/plain": "10.0"}
