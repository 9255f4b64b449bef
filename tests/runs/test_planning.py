"Dry runs, `max_tokens='auto'` and `lr='find'`."

import gc
import os
import random
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from fastai.callback.core import CancelFitException
from helpers import (
    TEXTS,
    At,
    Watch,
    logged,
    same_weights,
    tiny_classifier,
    tiny_config,
    tiny_dls,
    tiny_learner,
    weights,
)

from fasthugs.devices.choice import Peak
from fasthugs.lm import FasthugsError, MLMDataLoaders, TaggerDataLoaders, launch, mlm_learner, tagger_learner
from fasthugs.runs import dry_run as timing
from fasthugs.runs import trial
from fasthugs.runs.dry_run import dry_run


@pytest.fixture(autouse=True)
def short_trials(monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    gc.freeze()  # a search collects after each trial, and need not walk through all that is imported
    yield
    gc.unfreeze()


def config(run):
    return yaml.safe_load(Path(run, "config.yml").read_text())


def stop(learn):
    raise CancelFitException


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def size_of(folder):
    return sum(file.stat().st_size for file in Path(folder).rglob("*.safetensors"))


@pytest.mark.parametrize(
    "make, settings",
    [
        (tiny_learner, {"epochs": 2}),
        (tiny_learner, {"epochs": 1, "accumulate": 3, "optimizer": "muon", "gradient_checkpointing": True}),
        (tiny_classifier, {"epochs": 3, "precision": "bf16"}),
    ],
)
def test_a_dry_run_counts_rightly_and_leaves_no_trace(tok, make, settings, capsys):
    learn, untouched = make(tok), make(tok)
    learn.add_cb(watch := Watch()), untouched.add_cb(Watch())
    before, attributes = generators(), dict(vars(learn))
    report = dry_run(learn, "run", **settings)
    assert generators() == before and vars(learn) == attributes and not watch.seen and not list(Path().iterdir())
    assert learn.dls.train.passes_looked == learn.dls.valid.passes_looked == 0
    assert f"{report.tokens:,}" in capsys.readouterr().out
    state = learn.fit_run("run", **settings)
    untouched.fit_run("other", **settings)
    assert same_weights(weights(learn), weights(untouched)) and config("run") == config("other")
    assert (report.steps, report.tokens, report.passes) == (state.step, state.tokens, settings["epochs"])
    assert report.trainable_parameters == learn.hf_model.num_parameters()
    assert report.disk == pytest.approx(size_of("run"), rel=0.35) and report.peak_memory > 0


def test_a_dry_run_between_two_fits_changes_neither(tok):
    learn, untouched = tiny_learner(tok), tiny_learner(tok)
    for each in (learn, untouched):
        torch.manual_seed(0)
        each.freeze_to(-2)
        each.fit(1)
        if each is learn:
            report = dry_run(learn, steps=5, lr="find")
        each.fit(1)
    assert same_weights(weights(learn), weights(untouched)) and report.trainable_parameters < report.parameters


def test_a_dry_run_leaves_a_stopped_run_alone(tok):
    tiny_learner(tok).pretrain("run", steps=6, cbs=At(3, stop))
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    dry_run(tiny_learner(tok), "run", steps=6)
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "options, settings",
    [
        ({"bs": 2}, {"epochs": 2}),
        ({"bs": 2}, {"steps": 40, "accumulate": 4, "eval_every": 5}),
        ({"max_tokens": 128}, {"epochs": 2, "accumulate_tokens": 500}),
    ],
)
@pytest.mark.slow
def test_the_duration_is_right_by_a_clock_that_counts_work(tok, monkeypatch, options, settings):
    "Long rows cost more than their share, and the first call is slow."
    clock, calls, learn = [0.0], count(), tiny_learner(tok, max_seq_len=64, **options)
    forward = type(learn.objective).forward

    def costly(self, model, batch):
        rows, length = batch.ids.shape
        clock[0] += (10 + rows * length * (1 + length / 64)) * (3 if model.training else 1) + 5000 * (not next(calls))
        return forward(self, model, batch)

    monkeypatch.setattr(type(learn.objective), "forward", costly)
    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    report = dry_run(learn, save_minutes=None, **settings)
    clock[0], calls = 0.0, count()
    state = learn.pretrain("run", **settings)
    assert report.seconds == pytest.approx(clock[0], rel=0.1) and report.steps == pytest.approx(state.step, abs=2)
    timed = dry_run(learn, **settings | {"epochs": None, "steps": None, "time_limit": clock[0] - 5000})
    assert timed.steps == pytest.approx(state.step, rel=0.2)


def test_a_dry_run_warns(tok):
    learn = mlm_learner(tiny_dls(tok, [f"Ελληνικά κείμενα {text}" for text in TEXTS[:20] * 2]), tiny_config())
    warnings = " ".join(dry_run(learn, "run", steps=10**9, time_limit="1h").warnings)
    assert all(words in warnings for words in ("suits this text badly", "20 of 40 documents", "will pause"))


def test_a_dry_run_refuses_what_the_run_would(tok):
    Path("theirs").mkdir(), Path("theirs/notes").touch()
    learn = tiny_learner(tok)
    before = weights(learn)
    for out, settings, words in [
        ("theirs", {}, "not empty"),
        (None, {"step": 1}, "did you mean 'steps'"),
        (None, {"hogwild": 2, "accumulate": 2}, "hogwild needs"),
    ]:
        with pytest.raises(FasthugsError, match=words):
            dry_run(learn, out, **settings)
    assert dry_run(learn, hogwild=2).steps == len(learn.dls.train) and same_weights(before, weights(learn))


def test_a_dry_run_refuses_to_plan_over_its_own_starting_model(tok):
    tiny_learner(tok).pretrain("run", steps=1)
    with pytest.raises(FasthugsError, match="would replace the input"):
        dry_run(mlm_learner(tiny_dls("run/model")), "run", steps=2)


def limited(learn, tokens):
    "`learn` on a device that holds batches of so many tokens."

    def check(module, arguments):
        if arguments[1].ids.numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    learn.objective.register_forward_pre_hook(check)
    return learn


@pytest.mark.slow
def test_auto_keeps_the_step_and_resumes_with_other_memory(tok):
    usual = tiny_learner(tok).pretrain("usual", epochs=2)
    learn = limited(tiny_learner(tok, max_tokens="auto"), 200)
    state, chosen = learn.pretrain("whole", epochs=2), config("whole")
    assert (chosen["max_tokens"], chosen["accumulate"]) == (192, 3) and "bs" not in chosen
    assert state.tokens == usual.tokens and state.step == pytest.approx(usual.step, rel=0.15)
    limited(tiny_learner(tok, max_tokens="auto"), 200).pretrain("run", epochs=2, cbs=At(3, stop))
    (resumed := tiny_learner(tok, max_tokens="auto")).pretrain("run", epochs=2)
    (plain := tiny_learner(tok, max_tokens=192)).pretrain("plain", epochs=2, accumulate=3)
    assert same_weights(weights(learn), weights(resumed)) and same_weights(weights(learn), weights(plain))
    learn.pretrain("again", steps=1)
    assert config("again")["accumulate"] == 3


@pytest.mark.slow
def test_auto_takes_a_whole_step_at_once_if_it_fits(tok):
    tiny_learner(tok, max_tokens="auto", bs=4).pretrain("rows", steps=1, accumulate=4)
    tiny_classifier(tok, max_tokens="auto", bs=None).fit_run("tokens", steps=1, accumulate_tokens=480)
    assert config("rows")["accumulate"] == config("tokens")["accumulate"] == 1
    assert 12 * 48 <= config("rows")["max_tokens"] <= 16 * 48 and config("tokens")["max_tokens"] == pytest.approx(
        480, abs=16
    )


def test_auto_never_tries_what_would_get_it_killed(tok, monkeypatch):
    "A token takes a megabyte of 500."
    peak, learn = Peak(0), tiny_learner(tok, max_tokens="auto", bs=64)
    learn.objective.register_forward_pre_hook(
        lambda _, arguments: setattr(peak, "bytes", max(peak.bytes, arguments[1].ids.numel() * 10**6))
    )
    monkeypatch.setattr(trial, "watching_memory", lambda device: nullcontext(peak))
    monkeypatch.setattr(trial, "used_memory", lambda device: 0)
    monkeypatch.setattr(trial, "free_memory", lambda device: 500 * 10**6)
    learn.pretrain("run", steps=2)
    assert 300 < config("run")["max_tokens"] <= peak.bytes / 10**6 <= 425


def test_auto_says_so_when_nothing_fits(tok):
    with pytest.raises(FasthugsError, match="Not even one row of 48 tokens"):
        limited(tiny_learner(tok, max_tokens="auto"), 40).pretrain("run")
    assert not Path("run").exists()


@pytest.mark.parametrize("settings", [{}, {"optimizer": "muon", "accumulate": 2}])
def test_a_found_rate_is_used_stored_and_changes_nothing_else(tok, monkeypatch, settings):
    settings = settings | {"steps": 6}
    tiny_learner(tok, bs=4).pretrain("run", lr="find", cbs=At(3, stop), **settings)
    lr = config("run")["lr"]
    assert 1e-5 < lr < 0.1 and Path("run/lr_find.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr("fasthugs.runs.run.found_lr", None)
    (learn := tiny_learner(tok, bs=4)).pretrain("run", lr="find", **settings)
    (plain := tiny_learner(tok, bs=4)).pretrain("plain", lr=lr, **settings)
    assert same_weights(weights(learn), weights(plain)) and len(logged("run")) == len(logged("plain"))
    assert sorted(path.name for path in Path().iterdir()) == ["plain", "run"]


@pytest.mark.slow
def test_ranks_agree_on_what_they_find(tok):
    def job():
        rank, trial._STEPS, timing._ROUNDS = int(os.environ["RANK"]), 40, 1
        learn = tiny_learner(tok, max_tokens="auto")
        most = 200 if rank else 400

        def check(module, arguments):
            if arguments[1].ids.numel() > most:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        learn.objective.register_forward_pre_hook(check)
        report = dry_run(learn, "run", epochs=2)
        state = learn.pretrain("run", epochs=2, lr="find")
        torch.save([report.max_tokens, report.steps, state.step, weights(learn)], f"{rank}.pt")

    launch(job, processes=2)
    first, second = (torch.load(f"{rank}.pt") for rank in range(2))
    assert first[:3] == second[:3] and same_weights(first[3], second[3])
    assert first[0] == config("run")["max_tokens"] == 192 and first[1] == first[2]


@pytest.mark.slow
def test_mixed_joined_and_tagged_data_can_be_planned(tok):
    sizes = {"max_seq_len": 32, "max_tokens": "auto", "device": "cpu"}
    mixed = MLMDataLoaders.from_source([TEXTS[:20], TEXTS[20:]], tok, weights=[3, 1], **sizes)
    joined = MLMDataLoaders.from_texts(TEXTS, tok, join=True, **sizes)
    sentences = [(words := text.split()[:9], ["B-X"] + ["O"] * (len(words) - 1)) for text in TEXTS]
    tagged = tagger_learner(TaggerDataLoaders.from_source(sentences, tok, **sizes), tiny_config())
    for number, learn in enumerate([mlm_learner(mixed, tiny_config()), mlm_learner(joined, tiny_config()), tagged]):
        report, state = dry_run(learn, epochs=2), learn.fit_run(f"run-{number}", epochs=2)
        assert report.steps == state.step and report.tokens == pytest.approx(state.tokens, rel=0.05)
