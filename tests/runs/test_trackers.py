"The real clients, offline or on a local file."

import json
import os
import random
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import TEXTS, At, logged, same_weights, tiny_learner, weights

from fasthugs.cli.main import main
from fasthugs.lm import FasthugsError, FasthugsWarning, RunLog
from fasthugs.runs.reports import logs, trackers

NAMES = ["tensorboard", "wandb", "mlflow"]
RUN = {"steps": 8, "eval_every": 4, "save_every": 3}
pytestmark = pytest.mark.xdist_group("trackers")


@pytest.fixture(scope="module", autouse=True)
def local_clients(tmp_path_factory):
    home = tmp_path_factory.mktemp("trackers")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
            patch.delenv(name)
        for name, value in {
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_SILENT": "true",
            **{f"WANDB_{kind}_DIR": str(home) for kind in ("CONFIG", "CACHE", "DATA")},
            "MLFLOW_TRACKING_URI": f"sqlite:///{home.as_posix()}/mlflow.db",
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "DO_NOT_TRACK": "true",
        }.items():
            patch.setenv(name, value)
        yield
        if wandb := sys.modules.get("wandb"):
            wandb.teardown()


@pytest.fixture(autouse=True)
def own_experiment(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", tmp_path.name)
    monkeypatch.setattr(trackers, "_SEND_SECONDS", 0)
    monkeypatch.setattr(logs, "_FLUSH_SECONDS", 0)


def wandb_records(path):
    "A .wandb file is LevelDB's log: blocks of 32 KiB, whose chunks have a checksum, a length and a kind."
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (room := -at % 32768) < 7:
            at += room
        _, size, kind = struct.unpack_from("<IHB", content, at)
        parts, at = parts + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4) and at <= len(content):
            yield Record.FromString(parts)
            parts = b""


def in_wandb(run):
    files = sorted(Path(run).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns)
    records = [record for path in files for record in wandb_records(path)]

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    rows = [values(record.history.item) for record in records if record.HasField("history")]
    settings = values(item for record in records for item in record.config.update)
    curves = {key: [(row["_step"], row[key]) for row in rows if key in row] for key in ("loss", "valid_loss")}
    return len({path.name for path in files}), curves, settings["steps"]


def in_mlflow(run):
    from mlflow import MlflowClient

    client = MlflowClient()
    runs = client.search_runs([client.get_experiment_by_name(os.environ["MLFLOW_EXPERIMENT_NAME"]).experiment_id])
    newest = runs[0]
    assert (newest.info.status, newest.info.run_name) == ("FINISHED", run)
    curves = {
        key: sorted((metric.step, metric.value) for metric in client.get_metric_history(newest.info.run_id, key))
        for key in ("loss", "valid_loss")
    }
    return len(runs), curves, int(newest.data.tags.get("now.steps", newest.data.params["steps"]))


def in_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(f"{run}/tensorboard").Reload()
    curves = {key: [(event.step, event.value) for event in events.Scalars(key)] for key in ("loss", "valid_loss")}
    text = events.Tensors("settings/text_summary")[-1].tensor_proto.string_val[0].decode()
    return 1, curves, int(text.split(" steps: ")[1].split()[0])


def check_tracked(run, names=NAMES):
    "Each tracker has one run, with the settings and with each step of the log once."
    records = logged(run)
    for name in names:
        count, curves, steps = globals()[f"in_{name}"](run)
        assert (count, steps) == (1, records[-1]["step"]), name
        for key, points in curves.items():
            expected = [(record["step"], record[key]) for record in records if key in record]
            np.testing.assert_allclose(points, expected, rtol=1e-6, err_msg=name)


@pytest.mark.slow
def test_trackers_get_the_run_and_change_nothing(tok):
    def trained(out, **options):
        seen, learn = [], tiny_learner(tok)
        random.seed(0), np.random.seed(0)
        look = At(
            6, lambda _: seen.append((random.random(), np.random.rand(), signal.getsignal(signal.SIGINT).__name__))
        )
        learn.pretrain(out, cbs=look, **RUN, **options)
        return weights(learn), seen, [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    plain, tracked = trained("plain"), trained("run", report_to=NAMES)
    assert same_weights(plain[0], tracked[0]) and plain[1:] == tracked[1:]
    check_tracked("run")


@pytest.mark.slow
def test_stages_are_one_tracked_run(tok):
    tiny_learner(tok).pretrain("run", report_to=NAMES, steps=6, stages=[dict(steps=3), dict(max_seq_len=16)])
    check_tracked("run")


@pytest.mark.parametrize("crash", [2, 5], ids=["before any checkpoint", "after one"])
def test_a_crashed_run_carries_on_the_same_tracked_run(tok, crash):
    with pytest.raises(ZeroDivisionError):
        tiny_learner(tok).pretrain("run", report_to=NAMES, cbs=At(crash, lambda _: 1 / 0), **RUN)
    time.sleep(1)  # W&B names an offline folder by the second
    tiny_learner(tok).pretrain("run", report_to=NAMES, **RUN)
    check_tracked("run")


KILLED = """
import os, signal, sys
from fasthugs.cli.main import main
from fasthugs.runs.reports import logs, trackers

trackers._SEND_SECONDS = logs._FLUSH_SECONDS = 0
add = trackers.Tracking.add

def add_and_die(self, record):
    add(self, record)
    if record["step"] == 9:
        os.kill(os.getpid(), signal.SIGKILL)

trackers.Tracking.add = add_and_die
main(sys.argv[1:])
"""


@pytest.mark.skipif(os.name == "nt", reason="needs SIGKILL")
@pytest.mark.slow
def test_a_killed_run_has_no_step_twice(checkpoint, corpus):
    flags = ["pretrain", corpus, "--model", checkpoint, "--out", "run", "--max-seq-len", "48", "--device", "cpu"]
    flags += ["--steps", "12", "--save-every", "5", "--eval-every", "6", "--report-to", *NAMES]
    apart = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    killed = subprocess.run([sys.executable, "-c", KILLED, *flags], capture_output=True, text=True, env=apart)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert main(flags) == 0
    check_tracked("run")


def test_a_tracker_that_comes_late_catches_up_and_settings_may_change(tok):
    tiny_learner(tok).pretrain("run", steps=3, report_to="mlflow")
    tiny_learner(tok).pretrain("run", steps=5, report_to=["wandb", "mlflow"], tensorboard=True)
    check_tracked("run")


def test_a_new_fit_is_a_new_tracked_run(tok):
    learn = tiny_learner(tok, texts=TEXTS[:20])
    ids = []
    for _ in range(2):
        learn.fit(1, cbs=RunLog("log", report_to="mlflow"))
        ids.append(json.loads(Path("log/trackers.json").read_text())["runs"]["mlflow"][0])
    assert ids[0] != ids[1]


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_failing_tracker_never_ends_training(tok, monkeypatch, method):
    def fail(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(trackers.MLflow, method, fail)
    with pytest.warns(FasthugsWarning, match=r"Logging to mlflow failed \(no route\)") as warned:
        state = tiny_learner(tok).pretrain("run", report_to=["mlflow", "tensorboard"], **RUN)
    assert state.finished and Path("run/model/model.safetensors").exists()
    assert sum(warning.category is FasthugsWarning for warning in warned) == 1
    check_tracked("run", ["tensorboard"])


def test_a_wrong_tracker_is_refused_before_any_work(tok, monkeypatch, capsys):
    learn = tiny_learner(tok)
    with pytest.raises(FasthugsError, match="report_to is 'wand'; choose one of"):
        learn.pretrain("run", report_to="wand")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert main(["pretrain", "unread.txt", "--model", "unloaded", "--out", "run", "--report-to", "mlflow"])
    assert "pip install mlflow" in capsys.readouterr().err
    assert not Path("run").exists()
