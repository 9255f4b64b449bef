"Run by `make test-cuda` on a GPU, and with the other tests on a CPU. They need no network."

import math
import os

import pytest
import torch
from helpers import TEXTS, At, logged, tiny_classifier, tiny_config, tiny_dls, tiny_learner, tiny_tagger
from torch._dynamo.utils import counters

from fasthugs.cli.main import main
from fasthugs.devices.choice import choose_device
from fasthugs.lm import evaluate, mlm_learner, probe
from fasthugs.model.fast.layouts import has_flash_attention
from fasthugs.train.checking import disagreement
from tests.model.test_families import check_against_stock, with_lively_weights

DEVICE = choose_device(os.environ.get("FASTHUGS_TEST_DEVICE", "cpu"))
FAST = ["bert", "roberta", "xlm-roberta", "modernbert"]


@pytest.mark.parametrize("family", [*FAST, "distilbert", "deberta-v2"])
def test_fp32_gives_the_stock_loss_and_gradients(tok, family):
    learn = tiny_learner(tok, family, dropout=0.0, device=DEVICE, texts=TEXTS[:20])
    check_against_stock(learn.to_fp32(), tolerance=1e-4)


@pytest.mark.parametrize("family", FAST)
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_half_precision_agrees_on_rows_of_mixed_lengths(tok, family, precision):
    dls = tiny_dls(tok, [text[: 9 * n] for n, text in enumerate(TEXTS[:12], 1)], device=DEVICE, valid_pct=0)
    learn = with_lively_weights(mlm_learner(dls, tiny_config(family, 0.1)))
    learn.model.autocast, batch = precision, learn.objective.batch(*dls.train.one_pass(0)[0], tok.pad_token_id)
    assert batch.targets.padded and disagreement(learn.model, batch.to(DEVICE)) is None


@pytest.mark.parametrize("settings", [{}, {"precision": "bf16", "optimizer": "muon"}, {"precision": "fp16"}])
def test_a_run_learns_on_the_fast_path_and_goes_on_on_a_cpu(tok, settings):
    learn = tiny_learner(tok, "modernbert", device=DEVICE)
    state = learn.pretrain("run", steps=20, lr=1e-2, **settings)
    assert state.metrics["valid_loss"] < state.first_metrics["valid_loss"] - 0.2 and learn.model.encoder
    assert (
        tiny_learner(tok, "modernbert").pretrain("run", steps=22, lr=1e-2, **settings | {"precision": "fp32"}).step
        == 22
    )


@pytest.mark.parametrize("make", [tiny_classifier, tiny_tagger])
def test_the_other_jobs_learn_on_the_fast_path(tok, make):
    state = (learn := make(tok, device=DEVICE)).fit_run("run", epochs=8)
    assert state.metrics["valid_loss"] < state.first_metrics["valid_loss"] and learn.model.encoder


def test_evaluating_and_probing_give_the_figures_of_a_cpu(checkpoint):
    records = [{"text": f"{text[:30]} ___", "answer": "name"} for text in TEXTS[:9] if "_" not in text[:30]]
    here, there = (
        (
            evaluate(checkpoint, TEXTS[:9], device=device)["loss"],
            probe(checkpoint, cloze=records, device=device).iloc[0]["cloze_loss"],
        )
        for device in (DEVICE, "cpu")
    )
    assert here == pytest.approx(there, rel=0.01) and math.isfinite(sum(here))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_inductor_needs_few_graphs_for_200_batches_and_follows_the_eager_run(tok, family):
    torch.compiler.reset()
    counters.clear()
    for name in ("eager", "compiled"):
        learn = tiny_learner(tok, family, dropout=0.0, max_tokens=150, device=DEVICE)
        learn.pretrain(name, steps=200, compile=name == "compiled", precision="fp32")
    assert 0 < counters["stats"]["unique_graphs"] <= 4 and not counters["graph_break"] and learn.model.encoder
    assert counters["inductor"]["fxgraph_cache_miss"] + counters["inductor"]["fxgraph_cache_hit"]
    for eager, compiled in zip(logged("eager")[1:], logged("compiled")[1:], strict=True):
        for name in ("loss", "grad_norm"):
            assert compiled[name] == pytest.approx(eager[name], rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"precision": "bf16"}, {"gradient_checkpointing": True}])
def test_inductor_trains_with_dropout(tok, settings):
    torch.compiler.reset()
    state = (learn := tiny_learner(tok, device=DEVICE)).pretrain("run", steps=20, lr=1e-2, compile=True, **settings)
    assert state.metrics["valid_loss"] < state.first_metrics["valid_loss"] - 0.2 and learn.model.encoder


@pytest.mark.skipif(not has_flash_attention(DEVICE), reason="needs CUDA graphs and flash attention")
@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_replayed_steps_follow_those_without_graphs(tok, family, compiles):
    counts = []
    for captures in (False, True):
        (learn := with_lively_weights(tiny_learner(tok, family, dropout=0.0, device=DEVICE))).model.captures = captures
        graphs = At(9, lambda learn: counts.append(len(learn.model.replays.graphs) if learn.model.replays else 0))
        learn.pretrain(f"run-{captures}", steps=10, accumulate=2, compile=compiles, eval_every=4, cbs=graphs)
    assert counts[0] == 0 < counts[1]
    for plain, replayed in zip(logged("run-False")[1:], logged("run-True")[1:], strict=True):
        assert (replayed["loss"], replayed["grad_norm"]) == pytest.approx((plain["loss"], plain["grad_norm"]), rel=0.03)


@pytest.mark.skipif(not has_flash_attention(DEVICE), reason="needs CUDA graphs and flash attention")
@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_a_batch_of_full_size_stays_compiled(tok, family):
    torch.compiler.reset()
    dls = tiny_dls(tok, TEXTS * 40, device=DEVICE, max_tokens=16_384, join=True)
    learn, seen = mlm_learner(dls, tiny_config(family, 0.1)), []
    look = At(3, lambda learn: seen.append(learn.model.compiles_layers and bool(learn.model.replays.graphs)))
    assert learn.pretrain("run", steps=4, compile=True, cbs=look).finished and seen == [True]


@pytest.mark.skipif(DEVICE.type != "cuda", reason="only CUDA can tell of a wait")
@pytest.mark.parametrize("family, settings", [("bert", {"accumulate": 2}), ("modernbert", {"optimizer": "muon"})])
def test_a_step_never_waits_for_the_device(tok, monkeypatch, family, settings):
    monkeypatch.setattr("fasthugs.runs.reports.logs._FLUSH_SECONDS", math.inf)
    modes = [At(step, lambda _, mode=mode: torch.cuda.set_sync_debug_mode(mode)) for step, mode in ((2, 2), (24, 0))]
    try:
        learn = tiny_learner(tok, family, device=DEVICE, bs=4, join=True)  # one shape, since a capture waits
        assert learn.pretrain("run", steps=25, cbs=modes, **settings).finished
    finally:
        torch.cuda.set_sync_debug_mode(0)


def test_the_doctor_passes_and_notices_a_broken_kernel(capsys, monkeypatch):
    monkeypatch.setattr("fasthugs.evaluate.doctor._SECONDS", 0.0)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["doctor", "--device", str(DEVICE)]) == 0
    report = capsys.readouterr().out
    assert (
        report.count("tokens/s") == 2
        and f"torch {torch.__version__.partition('+')[0]}" in report
        and "FAILED" not in report
    )
    monkeypatch.setattr("fasthugs.model.fast.encoders.rotated", lambda projected, cos, sin: projected.unbind(1))
    monkeypatch.setattr("fasthugs.evaluate.doctor._saving_and_resuming", lambda bench: 1 / 0)
    assert main(["doctor", "--device", str(DEVICE)]) == 1
    failed = [line[:30].strip() for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert failed == ["fast path of modernbert", "sliding windows of long rows", "save, resume and export"]
