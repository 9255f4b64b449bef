import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fastai.optimizer import Adam
from helpers import ROOT, TEXTS, At, Watch, logged, same_weights, tiny_learner, weights
from safetensors.torch import load_file

from fasthugs.lm import (
    Checkpointing,
    FasthugsError,
    FasthugsWarning,
    MLMDataLoaders,
    RunLog,
    ShuffledSortedDL,
    StopOnSignal,
    TokenAccumulation,
    mlm_learner,
)
from fasthugs.runs import checkpoints as saving

TIMINGS = ("tokens_per_second", "data_wait", "elapsed", "time_left")


def figures(run):
    return [{name: value for name, value in record.items() if name not in TIMINGS} for record in logged(run)]


def signal_at(step, number=signal.SIGINT):
    return At(step, lambda learn: signal.raise_signal(number))


def crash_at(step):
    return At(step, lambda learn: 1 / 0)


def checkpoints(run):
    return [int(path.name[5:]) for path in sorted(Path(run, "checkpoints").iterdir())]


@pytest.mark.skipif(os.name == "nt", reason="needs fork and SIGKILL")
@pytest.mark.parametrize("length", [["--steps", "45", "--eval-every", "10"], ["--epochs", "4", "--accumulate", "2"]])
@pytest.mark.slow
def test_killed_runs_end_with_the_same_bits(checkpoint, corpus, length):
    flags = [
        "pretrain",
        corpus,
        "--model",
        checkpoint,
        "--max-seq-len",
        "48",
        "--save-every",
        "3",
        "--lr",
        "1e-2",
        "--device",
        "cpu",
        *length,
    ]
    result = subprocess.run([sys.executable, ROOT / "tests/killer.py", *flags], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("KILLED") >= 6 and result.stdout.count("Resuming") >= 4
    assert same_weights(load_file("calm/model/model.safetensors"), load_file("killed/model/model.safetensors"))
    assert figures("calm") == figures("killed")
    assert [record["step"] for record in logged("killed")] == list(range(len(logged("killed"))))


@pytest.mark.parametrize(
    "settings, options",
    [
        ({"steps": 30, "schedule": "cosine", "warmup": 4}, {"strategy": "span", "num_workers": 1}),
        ({"epochs": 4, "accumulate_tokens": 900, "label_smoothing": 0.1}, {"max_tokens": 400}),
        ({"steps": 30, "precision": "fp16", "gradient_checkpointing": True}, {"join": True}),
        ({"steps": 30, "eval_every": 4}, {"learner": {"opt_func": Adam}}),
    ],
)
@pytest.mark.slow
def test_signals_save_at_the_next_step_and_the_run_carries_on(tok, settings, options):
    calm, handlers = tiny_learner(tok, **options), signal.getsignal(signal.SIGINT)
    calm.pretrain("calm", lr=1e-2, **settings)
    learn = tiny_learner(tok, **options)
    for step, number, reason in [
        (4, signal.SIGINT, "interrupted"),
        (len(learn.dls.train), signal.SIGTERM, "terminated"),
    ]:
        state = learn.pretrain("run", lr=1e-2, cbs=signal_at(step, number), **settings)  # the same cell, run again
        assert (state.step, state.stop_reason, state.finished) == (step, reason, False) and checkpoints("run")[
            -1
        ] == step
    learn = tiny_learner(tok, **options)
    assert learn.pretrain("run", lr=1e-2, **settings).finished
    assert same_weights(weights(learn), weights(calm)) and figures("run") == figures("calm")
    assert signal.getsignal(signal.SIGINT) is handlers


def test_the_callbacks_resume_fit_one_cycle(tok):
    def fit(folder, *cbs, lr=1e-2):
        torch.manual_seed(0)
        learn = tiny_learner(tok)
        learn.fit_one_cycle(
            3, lr, cbs=[Checkpointing(folder, steps=4), RunLog(folder), StopOnSignal(), TokenAccumulation(2), *cbs]
        )
        return weights(learn)

    fit("run", signal_at(5))
    with pytest.raises(ZeroDivisionError):
        fit("run", crash_at(14))
    with pytest.raises(FasthugsError, match="lr schedule"):
        fit("run", lr=1e-3)
    assert same_weights(fit("run"), fit("calm")) and figures("run") == figures("calm")
    assert same_weights(fit("run", crash_at(1)), fit("calm"))


def test_resuming_makes_no_skipped_batch(tok, monkeypatch):
    tiny_learner(tok, valid_pct=0).pretrain("run", steps=30, cbs=signal_at(25))
    made, make_batch = [], ShuffledSortedDL.make_batch
    monkeypatch.setattr(ShuffledSortedDL, "make_batch", lambda *args: made.append(1) or make_batch(*args))
    tiny_learner(tok, valid_pct=0).pretrain("run", steps=30)
    assert len(made) == 5


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name, damage",
    [
        ("model.safetensors", flip_a_bit),
        ("state.safetensors", lambda path: os.truncate(path, 99)),
        ("state.json", flip_a_bit),
        ("manifest.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_falls_back(tok, name, damage):
    calm, learn = tiny_learner(tok), tiny_learner(tok)
    calm.pretrain("calm", steps=10)
    tiny_learner(tok).pretrain("run", steps=10, save_every=3, cbs=signal_at(7))
    damage(Path("run/checkpoints/step-00000007", name))
    with pytest.warns(FasthugsWarning, match="step-00000007 is damaged.*falling back"):
        learn.pretrain("run", steps=10)
    assert same_weights(weights(learn), weights(calm)) and figures("run") == figures("calm")


def test_no_whole_checkpoint_or_a_newer_one_is_not_overwritten(tok):
    tiny_learner(tok).pretrain("run", steps=2)
    manifest = Path("run/checkpoints/step-00000002/manifest.json")
    for content, message in (("{", "no undamaged checkpoint is left"), (json.dumps({"format": 99}), "upgrade")):
        manifest.write_text(content)
        with pytest.raises(FasthugsError, match=message):
            tiny_learner(tok).pretrain("run", steps=2)
    assert checkpoints("run") == [2]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tok, monkeypatch):
    def no_space(tensors, path, **kwargs):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(FasthugsError, match="No space left.*free some space"):
        tiny_learner(tok).pretrain(
            "run", steps=9, save_every=3, keep=1, cbs=At(5, lambda _: patch.setattr(saving, "save_file", no_space))
        )
    assert checkpoints("run") == [3]
    watch = Watch()
    assert tiny_learner(tok).pretrain("run", steps=9, cbs=watch).finished and len(watch.seen) == 6


def test_a_second_run_in_the_folder_is_refused(tok):
    def start_another(learn):
        with pytest.raises(FasthugsError, match="Another run"):
            tiny_learner(tok).pretrain("run", steps=6)

    tiny_learner(tok).pretrain("run", steps=6, cbs=At(3, start_another))
    assert [record["step"] for record in logged("run")] == list(range(7))


def test_changes_are_refused_by_name(tok, tokenizers):
    tiny_learner(tok).pretrain("run", steps=9, cbs=signal_at(3))
    before = Path("run/config.yml").read_text()
    changes = [
        ("training data", {"texts": TEXTS[1:]}, {}),
        ("tokenizer", {"tok": tokenizers["bpe"]}, {}),
        ("the model", {"family": "roberta"}, {}),
        ("dropout", {"dropout": 0.3}, {}),
        ("bs .was 16, now 8", {"bs": 8}, {}),
        ("mlm_probability", {"mlm_probability": 0.3}, {}),
        ("seed", {"seed": 1}, {}),
        ("lr .was 0.0005, now 0.1", {}, {"lr": 0.1}),
        ("accumulate", {}, {"accumulate": 2}),
        ("schedule", {}, {"schedule": "cosine"}),
        ("9 steps to 20 steps", {}, {"steps": 20}),
    ]
    for name, options, settings in changes:
        with pytest.raises(FasthugsError, match=name):
            tiny_learner(**{"tok": tok, **options}).pretrain("run", **{"steps": 9, **settings})
    assert Path("run/config.yml").read_text() == before and checkpoints("run") == [3]


def test_moving_things_and_other_logging_are_fine(checkpoint, corpus):
    def learner(data, model, **options):
        return mlm_learner(MLMDataLoaders.from_files(data, model), **options)

    learner(corpus, checkpoint).pretrain("run", steps=6, cbs=signal_at(3))
    shutil.move("run", "moved"), shutil.copy(corpus, "copy.txt"), shutil.copytree(checkpoint, "model")
    with pytest.raises(FasthugsError, match="starting model"):
        learner("copy.txt", "model", pretrained=False).pretrain("moved", steps=6)
    watch = Watch()
    learner("copy.txt", "model").pretrain("moved", steps=6, save_every=1, eval_every=2, train_metrics=False, cbs=watch)
    assert len(watch.seen) == 3


def test_a_finished_run_says_so_and_extends_from_its_last_weights(tok, capsys):
    def spoil(learn):
        learn.hf_model.cls.predictions.bias.data[-1] += 9

    first = tiny_learner(tok)
    first.pretrain("run", steps=8, eval_every=4, cbs=At(6, spoil))
    again, watch = tiny_learner(tok), Watch()
    again.pretrain("run", steps=8, cbs=watch)
    assert (
        "already finished" in capsys.readouterr().out
        and not watch.seen
        and same_weights(weights(again), weights(first))
    )
    assert again.hf_model.cls.predictions.bias[-1] < 1  # the best weights, not the last

    again.pretrain("run", steps=28, restore_best=False)
    rates = [record["lr"] for record in logged("run")[9:]]
    assert "new schedule" in capsys.readouterr().out and again.hf_model.cls.predictions.bias[-1] > 8
    assert len(rates) == 20 and rates[0] < max(rates) > rates[-1]
    with pytest.raises(FasthugsError, match="already done 28 steps"):
        again.pretrain("run", steps=20)


def test_a_signal_that_reaches_the_workers_too_still_saves(tok):
    def signal_all(learn):
        for pid in [*(worker.pid for worker in multiprocessing.active_children()), os.getpid()]:
            os.kill(pid, signal.SIGTERM)

    state = tiny_learner(tok, num_workers=1).pretrain("run", steps=9, cbs=At(3, signal_all))
    assert state.stop_reason == "terminated" and checkpoints("run") == [3]
