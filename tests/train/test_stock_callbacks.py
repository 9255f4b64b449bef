import ast
import importlib
import json
import math
import sys
from pathlib import Path
from unittest.mock import MagicMock

import fastai.callback
import pandas as pd
import pytest
import torch
from fastai.callback import all as stock
from helpers import At, logged, same_weights, tiny_classifier, tiny_learner, weights
from safetensors.torch import load_file

from fasthugs.lm import Callback, FasthugsError, FasthugsWarning


def train(learn, how, cbs):
    "Two epochs; gives the validation losses that fastai's callbacks should have seen."
    if how == "fit":
        learn.fit(2, cbs=cbs)
        return [row[1] for row in learn.recorder.values]
    assert learn.fit_run("run", epochs=2, cbs=cbs).finished
    return validated("run")


def validated(run):
    return [record["valid_loss"] for record in logged(run) if "valid_loss" in record]


def imported(module, name):
    return getattr(importlib.import_module(f"fastai.callback.{module}"), name)


@pytest.fixture
def learn(tok):
    return tiny_learner(tok, bs=64)


both = pytest.mark.parametrize("how", ["fit", "run"])

# How to make each, and what shows that it has worked.
WORKING = {
    "TerminateOnNaNCallback": (stock.TerminateOnNaNCallback, lambda cb, learn: learn.state.finished),
    "TrackerCallback": (stock.TrackerCallback, lambda cb, learn: cb.best == learn.recorder.values[-1][1]),
    "EarlyStoppingCallback": (stock.EarlyStoppingCallback, lambda cb, learn: cb.best == learn.recorder.values[-1][1]),
    "SaveModelCallback": (stock.SaveModelCallback, lambda cb, learn: learn.validate()[0] == pytest.approx(cb.best)),
    "CSVLogger": (
        stock.CSVLogger,
        lambda cb, learn: (
            list(pd.read_csv("history.csv").valid_loss) == pytest.approx([row[1] for row in learn.recorder.values])
        ),
    ),
    "ShowGraphCallback": (stock.ShowGraphCallback, lambda cb, learn: learn.state.finished),
    "GradientClip": (lambda: stock.GradientClip(0.1), lambda cb, learn: learn.state.finished),
    "BnFreeze": (stock.BnFreeze, lambda cb, learn: learn.state.finished),
    "ChannelsLast": (stock.ChannelsLast, lambda cb, learn: learn.state.finished),
    "MixedPrecision": (stock.MixedPrecision, lambda cb, learn: learn.state.finished),
    "ShortEpochCallback": (lambda: stock.ShortEpochCallback(0.01, False), lambda cb, learn: learn.state.step == 4),
    "CollectDataCallback": (stock.CollectDataCallback, lambda cb, learn: len(cb.data) > learn.state.step),
    "HookCallback": (stock.HookCallback, lambda cb, learn: len(cb.hooks) == len(cb.modules)),
    "ActivationStats": (
        stock.ActivationStats,
        lambda cb, learn: len(cb.stats) == learn.state.step and cb.stats[-1][5]["std"] > 0,
    ),
    "MCDropoutCallback": (
        stock.MCDropoutCallback,
        lambda cb, learn: learn.validate(cbs=cb)[0] != learn.validate(cbs=cb)[0],
    ),
    "ParamScheduler": (
        lambda: stock.ParamScheduler({"wd": stock.SchedLin(0.0, 1.0)}),
        lambda cb, learn: cb.hps["wd"] == pytest.approx([i / learn.state.step for i in range(learn.state.step)]),
    ),
    "FetchPredsCallback": (
        lambda: stock.FetchPredsCallback(),
        lambda cb, learn: torch.equal(cb.preds.top_ids, learn.get_preds().top_ids),
    ),
}
REFUSED = {
    "MixHandler": "blend",
    "MixUp": "blend",
    "CutMix": "blend",
    "ModelResetter": "recurrent",
    "RNNCallback": "recurrent",
    "RNNRegularizer": "recurrent",
    "ModelToHalf": "half precision",
    "NonNativeMixedPrecision": "half precision",
    "GatherPredsCallback": "get_preds",
    "TensorBoardProjectorCallback": "images",
}
IN_EVERY_LEARNER = {"TrainEvalCallback", "ProgressCallback"}
WITH_TESTS_OF_THEIR_OWN = {
    *("ReduceLROnPlateau", "LRFinder", "GradientAccumulation", "TensorBoardBaseCallback", "TensorBoardCallback"),
    *("WandbCallback", "CometCallback", "AzureMLCallback"),
}


def test_no_stock_callback_is_forgotten():
    modules = [ast.parse(path.read_text("utf-8")) for path in Path(fastai.callback.__file__).parent.glob("*.py")]
    classes = [node for module in modules for node in module.body if isinstance(node, ast.ClassDef)]
    found = {"Callback"}
    for _ in classes:
        found |= {node.name for node in classes if found & set(map(ast.unparse, node.bases))}
    assert found == {"Callback", *WORKING, *REFUSED, *IN_EVERY_LEARNER, *WITH_TESTS_OF_THEIR_OWN}


@both
@pytest.mark.parametrize("name", WORKING)
def test_a_stock_callback_works(learn, name, how):
    make, has_worked = WORKING[name]
    losses = train(learn, how, cb := make())
    assert len(losses) == {"fit": 2, "run": 3}[how] and losses[-1] < losses[0] + 0.05
    assert [row[1] for row in learn.recorder.values] == pytest.approx(losses) and has_worked(cb, learn)


@both
def test_the_others_are_refused_with_the_reason(learn, how):
    before = weights(learn)
    for name, reason in REFUSED.items():
        with pytest.raises(FasthugsError, match=f"{name} .*{reason}"):
            train(learn, how, (getattr(stock, name, None) or imported("tensorboard", name))())
    assert same_weights(before, weights(learn)) and not Path("run").exists()


@both
def test_gradient_accumulation_is_refused_for_ours(learn, how):
    with pytest.raises(FasthugsError, match="count target tokens.*TokenAccumulation"):
        train(learn, how, stock.GradientAccumulation(600))


def test_those_that_set_the_rate_work_under_fit_and_are_refused_by_a_run(learn):
    learn.fit(2, 1e-3, cbs=stock.ReduceLROnPlateau(min_delta=9))
    assert learn.opt.hypers[-1]["lr"] == pytest.approx(1e-4)
    learn.fit(9, cbs=stock.LRFinder(num_it=6))
    assert len(learn.recorder.lrs) == 6
    with pytest.raises(FasthugsError, match="ReduceLROnPlateau would have no effect"):
        learn.pretrain("plateau", steps=1, cbs=stock.ReduceLROnPlateau())
    with pytest.raises(FasthugsError, match="ParamScheduler would have no effect"):
        learn.pretrain("scheduled", steps=1, cbs=stock.ParamScheduler({"lr": stock.SchedLin(1.0, 2.0)}))
    with pytest.raises(FasthugsError, match="lr_find"):
        learn.pretrain("finder", cbs=stock.LRFinder())


@both
def test_tensorboard(learn, how):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    cb = imported("tensorboard", "TensorBoardCallback")("board")
    losses = train(learn, how, cb)
    learn.add_cb(cb).validate()
    events = EventAccumulator("board").Reload()
    assert [event.value for event in events.Scalars("valid_loss")] == pytest.approx(losses)
    assert [event.step for event in events.Scalars("train_loss")] == list(range(1, learn.state.step + 1))
    assert cb.trace_model and cb.log_preds
    cb.projector = True
    with pytest.raises(FasthugsError, match="images"):
        learn.fit(1)


@both
def test_wandb(learn, how, monkeypatch, tmp_path):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb

    sent = []
    try:
        with wandb.init(settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True)) as run:
            monkeypatch.setattr(wandb, "log", lambda data, step=None: (sent.append((step, data)), run.log(data, step)))
            losses = train(learn, how, imported("wandb", "WandbCallback")())
            assert run.config["batch per epoch"] == len(learn.dls.train) and json.dumps(dict(run.config))
    finally:
        wandb.teardown()
    assert [data["valid_loss"] for _, data in sent if "valid_loss" in data] == pytest.approx(losses)
    steps = [step for step, _ in sent if step is not None]
    assert steps == sorted(steps) and steps[0] == 0


@both
@pytest.mark.parametrize("module, name", [("comet", "CometCallback"), ("azureml", "AzureMLCallback")])
def test_hosted_loggers_against_a_stand_in(learn, how, module, name, monkeypatch):
    client = MagicMock()
    for package in ("comet_ml", "azureml", "azureml.core", "azureml.core.run", "azureml.exceptions"):
        monkeypatch.setitem(sys.modules, package, client)
    monkeypatch.setattr("builtins.keep_experiment_running", False, raising=False)  # fastai's Comet lacks this name
    try:
        losses = train(learn, how, imported(module, name)(*["project"] * (module == "comet")))
    finally:
        del sys.modules[f"fastai.callback.{module}"]
    assert all(str(loss)[:6] in str(client.mock_calls) for loss in losses)


class Epochs(Callback):
    order = 70

    def __init__(self):
        self.rows, self.passes = [], 0

    def after_train(self):
        self.passes += 1

    def after_epoch(self):
        self.rows.append({"step": self.state.step, **dict(zip(self.recorder.metric_names, self.recorder.log))})


@pytest.mark.parametrize("build", [tiny_learner, tiny_classifier])
def test_every_validation_ends_an_epoch(tok, build):
    learn, seen = build(tok), Epochs()
    steps = len(learn.dls.train) + 2
    learn.fit_run("run", steps=steps, eval_every=steps - 1, cbs=seen)
    records = [record for record in logged("run") if "valid_loss" in record]
    assert [row["step"] for row in seen.rows] == [0, steps - 1, steps] == learn.recorder.iters and seen.passes == 2
    for row, record in zip(seen.rows, records):
        assert (row["valid_loss"], row["accuracy"]) == pytest.approx((record["valid_loss"], record["valid_accuracy"]))
    assert math.isnan(seen.rows[0]["train_loss"]) and seen.rows[-1]["train_loss"] == learn.recorder.losses[-1]


def test_a_recorder_with_training_metrics(learn):
    learn.recorder.train_metrics = True
    learn.pretrain("run", steps=2, eval_every=1, lr=1e-2, cbs=(seen := Epochs()))
    last = logged("run")[-1]
    assert [seen.rows[-1][name] for name in ("train_accuracy", "valid_accuracy")] == pytest.approx(
        [last["accuracy"], last["valid_accuracy"]]
    )


@both
def test_without_a_validation_set_the_time_is_no_loss(tok, how):
    learn, seen = tiny_learner(tok, valid_pct=0, bs=64), Epochs()
    with pytest.warns(FasthugsWarning, match="SaveModelCallback is set aside"):
        train(learn, how, [seen, stock.SaveModelCallback()])
    assert [math.isnan(row["valid_loss"]) and row["train_loss"] > 0 for row in seen.rows] == [True, True]


def spoil(learn):
    learn.hf_model.cls.predictions.bias.data[-1] += 9


def test_trackers_finish_a_run_and_remember_across_a_stop(tok):
    def start(name, *cbs):
        learn = tiny_learner(tok)
        trackers = [stock.EarlyStoppingCallback(patience=3), stock.SaveModelCallback(fname=name)]
        cbs = [*trackers, stock.CSVLogger(f"{name}.csv"), At(5, spoil), *cbs]
        learn.pretrain(name, steps=99, lr=1e-2, eval_every=2, restore_best=False, cbs=cbs)
        return learn

    calm = start("calm")
    start("run", At(7, lambda learn: setattr(learn.state, "stop_reason", "interrupted")))
    for learn in (calm, start("run"), start("run")):
        assert (learn.state.stop_reason, learn.state.step) == ("patience", 10)
        assert learn.validate()[0] == pytest.approx(validated("calm")[2])
    assert list(pd.read_csv("run.csv").valid_loss) == pytest.approx(validated("calm"))
    assert load_file("run/checkpoints/step-00000010/model.safetensors")["cls.predictions.bias"][-1] > 5


def test_a_callback_may_cancel_in_the_last_after_epoch(learn):
    class Cancel(Callback):
        def after_epoch(self):
            if self.state.step:
                raise stock.CancelFitException

    assert learn.pretrain("last", steps=2, eval_every=9, cbs=Cancel).finished
    assert learn.pretrain("early", steps=9, eval_every=2, cbs=Cancel).stop_reason == "cancelled"
