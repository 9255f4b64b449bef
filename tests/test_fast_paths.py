import math

import pytest
import torch
from helpers import TEXTS, At, same_weights, tiny_config, tiny_dls, tiny_learner, weights
from test_families import check_against_stock
from torch.nn.utils import prune

from fasthugs.lm import Callback, mlm_learner
from fasthugs.model import deferred, kernels

FAST = ["bert", "roberta", "xlm-roberta", "modernbert"]


@pytest.fixture
def as_if_large(monkeypatch):
    "Tiny models take the routes of large ones: oneDNN's products, and several slices of the vocabulary."
    monkeypatch.setattr(kernels, "_suits_onednn", lambda x, weight: True)
    monkeypatch.setattr(deferred, "_SLICE_ELEMENTS", 1)


@pytest.mark.parametrize("family", FAST)
@pytest.mark.parametrize("options", [{}, {"join": True}], ids=["padded", "full rows"])
def test_the_routes_of_large_models_are_exact(tok, family, options, as_if_large):
    learn = tiny_learner(tok, family, dropout=1e-12, texts=TEXTS[:30], **options)  # dropout's route, dropping nothing
    assert learn.model.encoder
    check_against_stock(learn)


@pytest.mark.parametrize("family", FAST)
def test_untied_and_frozen_models_are_exact(tok, family, as_if_large):
    dls = tiny_dls(tok, TEXTS[:30])
    check_against_stock(mlm_learner(dls, tiny_config(family, 0.0, tie_word_embeddings=False)))
    frozen = mlm_learner(dls, tiny_config(family, 0.0))
    frozen.freeze_to(2)
    check_against_stock(frozen)


def test_a_hooked_model_takes_the_stock_forward_pass(tok):
    learn = tiny_learner(tok, dropout=0.0, texts=TEXTS[:30])
    prune.l1_unstructured(learn.hf_model.bert.encoder.layer[0].intermediate.dense, "weight", 0.5)
    assert learn.model.encoder is None
    check_against_stock(learn)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_dropout_has_torchs_distribution(p):
    torch.manual_seed(0)
    x = torch.ones(50, requires_grad=True)
    draws = torch.stack([kernels.dropout(x, p) for _ in range(4000)])
    dropped = (draws == 0).double()
    assert draws.unique().tolist() == pytest.approx([0, 1 / (1 - p)])
    assert (dropped.mean(0) - p).abs().max() < 4.5 * math.sqrt(p * (1 - p) / 4000)  # at each position, the ends too
    assert dropped.sum(1).var() == pytest.approx(50 * p * (1 - p), rel=0.12)
    assert (torch.corrcoef(dropped.T) - torch.eye(50)).abs().max() < 0.13
    assert torch.equal(torch.autograd.grad(draws[0].sum(), x)[0], draws[0])


@pytest.mark.parametrize("family", FAST)
def test_dropout_stands_where_the_stock_model_has_it(tok, family, monkeypatch):
    "With each dropout turned into a factor that depends on its rate, both models must still agree."
    config = tiny_config(family)
    for index, name in enumerate(
        name for name, value in config.to_dict().items() if "dropout" in name and value is not None
    ):
        setattr(config, name, 0.1 * (index + 1))
    config._attn_implementation = "eager"
    learn = mlm_learner(tiny_dls(tok, TEXTS[:30]), config)
    monkeypatch.setattr(
        torch.nn.functional, "dropout", lambda x, p, training=True, inplace=False: x * (1 + p * training)
    )
    monkeypatch.setattr(kernels._Drop, "apply", lambda x, p: x * (1 + p))
    check_against_stock(learn)


def test_logits_read_after_the_step_are_those_of_the_loss(tok):
    class Compare(Callback):
        checked = 0

        def after_batch(self):
            hits = self.learn.batch_hits()
            assert torch.nn.functional.cross_entropy(self.pred, self.y).item() == pytest.approx(
                self.loss.item(), rel=1e-5
            )
            assert hits == (self.pred.argmax(1) == self.y).sum()
            self.checked += 1

    watched, alone, compare = tiny_learner(tok), tiny_learner(tok), Compare()
    watched.pretrain("watched", steps=8, lr=0.05, cbs=compare)
    alone.pretrain("alone", steps=8, lr=0.05)
    assert compare.checked > 8 and same_weights(weights(watched), weights(alone))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_compiled_layers_are_exact(tok, family):
    learn = tiny_learner(tok, family, dropout=0.0, texts=TEXTS[:30])
    learn.model.compiles_layers = True
    with torch.compiler.set_stance(force_backend="eager"):  # traces as ever, and spares the C++ compiler's minute
        check_against_stock(learn)


def test_gradient_checkpointing_recomputes_the_fast_layers(tok):
    learn, calls = tiny_learner(tok, valid_pct=0), []
    for name, recompute in (("plain", False), ("recomputed", True)):
        with torch.profiler.profile() as profile:
            learn.pretrain(
                name,
                steps=1,
                gradient_checkpointing=recompute,
                cbs=At(1, lambda learn: calls.append(learn.model.encoder)),
            )
        calls.append(sum(event.name == "aten::softmax" for event in profile.events()))
    assert calls[0] and calls[2] and calls[3] == calls[1] + 2


@pytest.mark.cuda
@pytest.mark.parametrize("family", [*FAST, "distilbert", "deberta-v2"])
def test_cuda_gives_the_stock_loss_and_gradients(tok, family):
    check_against_stock(tiny_learner(tok, family, dropout=0.0, device="cuda"), tolerance=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [{}, {"precision": "fp16"}, {"compile": True}])
def test_a_cuda_run_learns_and_goes_on_on_a_cpu(tok, settings):
    learn = tiny_learner(tok, device="cuda")
    before = learn.validate()[0]
    learn.pretrain("run", steps=30, lr=1e-2, **settings)
    assert learn.validate()[0] < before - 0.2
    assert tiny_learner(tok).pretrain("run", steps=32, lr=1e-2).step == 32


@pytest.mark.cuda
def test_a_cuda_step_never_waits_for_the_device(tok, monkeypatch):
    monkeypatch.setattr("fasthugs.runs.reports.logs._FLUSH_SECONDS", math.inf)
    modes = [
        At(step, lambda _, mode=mode: torch.cuda.set_sync_debug_mode(mode))
        for step, mode in ((2, "error"), (6, "default"))
    ]
    try:
        assert tiny_learner(tok, device="cuda").pretrain("run", steps=8, cbs=modes).finished
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("slice_elements", [1, 1 << 21])
def test_ties_are_hits_only_where_argmax_says_so(monkeypatch, slice_elements):
    monkeypatch.setattr(deferred, "_SLICE_ELEMENTS", slice_elements)
    decoder, features = torch.nn.Linear(3, 1500, bias=False), torch.eye(3).repeat(1500, 1)
    decoder.weight.data.zero_()  # the first feature ties everything, the second within a slice, the third across two
    decoder.weight.data[[600, 700], 1] = decoder.weight.data[[900, 1100], 2] = 1
    targets = torch.arange(1500).repeat_interleave(3)
    is_hit = decoder(features).argmax(1) == targets
    assert targets[is_hit].tolist() == [0, 600, 900]
    hits = [
        deferred.DeferredLogits(features[rows], decoder).cross_entropy(targets[rows])[1] for rows in (is_hit, ~is_hit)
    ]
    assert hits == [3, 0]
