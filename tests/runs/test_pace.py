"What a run chooses for speed, and that it keeps to its choices."

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    TEXTS,
    At,
    logged,
    same_weights,
    tiny_classifier,
    tiny_config,
    tiny_dls,
    tiny_learner,
    tiny_tagger,
    weights,
)
from safetensors.torch import load_file
from torch._dynamo.utils import counters

from fasthugs.lm import Callback, FasthugsWarning, MLMDataLoaders, mlm_learner
from fasthugs.model.fast import compiling
from fasthugs.train import pace, placement


def config(run):
    return yaml.safe_load(Path(run, "config.yml").read_text())


def stop_at(step):
    return At(step, lambda learn: setattr(learn.state, "stop_reason", "interrupted"))


@pytest.fixture
def compiled(monkeypatch, with_bf16):
    "The calls that would be compiled, where that pays from 3,000 tokens of a tiny BERT on."
    calls = []
    monkeypatch.setattr(compiling, "_compiled", lambda code, on_cpu: calls.append(code) or code)
    monkeypatch.setattr(pace, "_SAVED_BY_A_THREAD", torch.get_num_threads() * 40 / (3000 * 2 * 16))
    return calls


@pytest.mark.parametrize("make", [tiny_learner, tiny_classifier, tiny_tagger])
def test_bf16_is_the_default_learns_and_resumes_exactly(tok, with_bf16, make):
    (calm := make(tok)).fit_run("calm", steps=50, lr=3e-3)
    make(tok).fit_run("run", steps=50, lr=3e-3, cbs=stop_at(5))
    (resumed := make(tok)).fit_run("run", steps=50, lr=3e-3)
    assert config("run")["precision"] == "bf16" and same_weights(weights(calm), weights(resumed))
    first, last = ([record["loss"] for record in logged("calm")[part]] for part in (slice(1, 11), slice(-10, None)))
    assert sum(last) < 0.95 * sum(first)


def test_code_outside_the_model_still_gets_fp32(tok, with_bf16):
    def outputs(cb):
        return cb.pred, cb.model(*cb.xb), cb.model.states(cb.x)

    seen, learn = set(), tiny_classifier(tok, family="distilbert")
    learn.loss_func = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 3.0]))
    for one in (learn, tiny_learner(tok, "modernbert", texts=TEXTS[:20])):
        one.fit(1, cbs=Callback(after_batch=lambda cb: seen.update((cb.model.autocast, x.dtype) for x in outputs(cb))))
    assert seen == {(torch.bfloat16, torch.float32)}


def test_a_run_keeps_its_precision_where_it_can(tok, monkeypatch):
    def start(run, has_bf16, **settings):
        monkeypatch.setattr(placement, "has_fast_bf16", lambda device: has_bf16)
        tiny_learner(tok).pretrain(run, **settings)
        return config(run)["precision"]

    assert [start("a", False, steps=1), start("a", True, steps=2)] == ["fp32", "fp32"]
    assert [start("b", True, steps=1), start("b", False, steps=2)] == ["bf16", "fp32"]
    assert start("a", True, steps=3, precision="bf16") == "bf16"


@pytest.mark.parametrize(
    "settings, compiles",
    [
        ({"steps": 2}, False),
        ({"steps": 2, "accumulate": 4}, True),
        ({"epochs": 1}, True),
        ({"time_limit": "1h"}, True),
        ({"time_limit": "1m"}, False),
        ({"epochs": 1, "compile": False}, False),
    ],
)
def test_a_run_compiles_when_its_work_pays_and_says_so(tok, compiled, capsys, settings, compiles):
    tiny_learner(tok).pretrain("run", cbs=stop_at(1), **settings)
    assert bool(compiled) == config("run")["compile"] == ("Compiling" in capsys.readouterr().out) == compiles


def test_a_resumed_run_keeps_that_choice_and_an_extended_one_counts_again(tok, compiled):
    tiny_learner(tok).pretrain("run", steps=8, compile=False, cbs=stop_at(1))
    tiny_learner(tok).pretrain("run", steps=8)
    assert not compiled
    tiny_learner(tok).pretrain("run", steps=16)
    assert compiled


def test_a_plain_fit_counts_too_but_not_a_search_for_the_rate(tok, compiled):
    (learn := tiny_learner(tok)).lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    tiny_learner(tok, texts=TEXTS[:5]).fit(1)
    assert not compiled
    learn.fit_one_cycle(1)
    assert compiled and not learn.model.compiles_layers


def test_compiling_does_not_use_up_the_warm_up_of_a_timed_run(tok, compiled):
    def slow(cb):
        cb.live.clock_zero -= 100 * (cb.state.step == 0)

    tiny_learner(tok, valid_pct=0).pretrain("run", time_limit=200, cbs=[Callback(after_backward=slow), stop_at(3)])
    assert logged("run")[-1]["step"] == 3 and 0 < logged("run")[-1]["lr"] < 0.2 * config("run")["lr"]


def half_frozen(tok):
    (learn := tiny_classifier(tok)).freeze_to(2)
    return learn


def with_adapters_and_a_teacher(tok):
    start = tiny_learner(tok, dropout=0.0).save_pretrained("start")
    return mlm_learner(tiny_dls(tok), start, lora=2, teacher=start)


@pytest.mark.slow
@pytest.mark.parametrize("make", [half_frozen, with_adapters_and_a_teacher, lambda tok: tiny_tagger(tok, "modernbert")])
def test_other_kinds_of_run_compile_without_a_break_and_follow_the_eager_one(tok, make):
    torch.compiler.reset()
    counters.clear()
    for name in ("eager", "compiled"):
        with torch.compiler.set_stance(force_backend="aot_eager"):  # traces both passes, and spares the C++ compiler
            make(tok).fit_run(name, steps=12, lr=1e-3, accumulate=2, compile=name == "compiled")
    assert 0 < counters["stats"]["unique_graphs"] <= 3 and not counters["graph_break"]
    for eager, compiled in zip(logged("eager")[1:], logged("compiled")[1:], strict=True):
        assert (compiled["loss"], compiled["grad_norm"]) == pytest.approx((eager["loss"], eager["grad_norm"]), rel=2e-3)


@pytest.mark.slow
def test_without_a_compiler_it_trains_anyway(tok):
    torch.compiler.reset()
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}),
        pytest.warns(FasthugsWarning, match="torch.compile does not work here"),
    ):
        assert tiny_learner(tok).pretrain("run", steps=3, compile=True).finished


@pytest.mark.slow
def test_a_compiled_run_resumes_exactly_with_an_empty_cache(checkpoint, corpus, with_bf16):
    script = f"""
import sys
from fasthugs.lm import Callback, MLMDataLoaders, mlm_learner
def stop(cb):
    if cb.state.step == int(sys.argv[2]): cb.state.stop_reason = "interrupted"
dls = MLMDataLoaders.from_files({corpus!r}, {checkpoint!r}, max_tokens=700, max_seq_len=60, valid_pct=0)
mlm_learner(dls).pretrain(sys.argv[1], steps=12, compile=True, cbs=Callback(after_batch=stop))
"""
    for run, step, cache in (("calm", 99, "one"), ("run", 5, "one"), ("run", 99, "other")):
        own = {"TORCHINDUCTOR_CACHE_DIR": str(Path(cache).absolute()), "OMP_NUM_THREADS": "2"}
        command = [sys.executable, "-c", script, run, str(step)]
        assert "does not work" not in subprocess.check_output(
            command, env=os.environ | own, text=True, stderr=subprocess.STDOUT
        )
    assert same_weights(*(load_file(f"{run}/model/model.safetensors") for run in ("calm", "run")))


def test_short_rows_fill_a_batch_unless_it_was_sized_or_the_run_began_otherwise(tok, monkeypatch, capsys):
    def start(run, options=None, **settings):
        dls = MLMDataLoaders.from_texts(TEXTS, tok, max_seq_len=12, device="cpu", **options or {})
        mlm_learner(dls, tiny_config()).pretrain(run, **{"steps": 1} | settings)
        return config(run).get("bs") or config(run)["max_tokens"]

    assert start("small corpus") == 16
    monkeypatch.setattr("fasthugs.runs.sizing._LEAST_STEPS", 1)
    assert start("run") == 2048 and "Using max_tokens 2,048" in capsys.readouterr().out
    assert [start("given", {"bs": 16}), start("step", accumulate=2), start("small corpus", steps=2)] == [16] * 3
    monkeypatch.setattr("fasthugs.runs.sizing._LEAST_STEPS", 500)
    assert start("run", steps=2) == 2048
