import math
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from helpers import TEXTS, At, same_weights, tiny_config, tiny_dls, tiny_learner, weights
from torch.nn.utils import prune
from transformers import AutoModelForMaskedLM

from fasthugs.lm import Batch, Callback, mlm_learner
from fasthugs.model import wrapper
from fasthugs.model.fast import kernels
from fasthugs.model.fast.layouts import Room
from fasthugs.model.fast.logits import DeferredLogits
from fasthugs.train import optimizer
from fasthugs.train.checking import _distances, _outcome, disagreement
from tests.model.test_families import check_against_stock, with_lively_weights

FAST = ["bert", "roberta", "xlm-roberta", "modernbert"]
CPU = torch.device("cpu")


@pytest.fixture
def as_if_large(monkeypatch):
    "Tiny models take the routes of large ones, which have oneDNN's products."
    monkeypatch.setattr(kernels, "_suits_onednn", lambda x, weight: x.dtype == torch.float32)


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


@pytest.mark.parametrize("dropout", [kernels.dropout, kernels.hashed_dropout])
@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_dropout_has_torchs_distribution(p, dropout):
    torch.manual_seed(0)
    x = torch.ones(50, requires_grad=True)
    draws = torch.stack([dropout(x, p) for _ in range(4000)])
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


@pytest.mark.parametrize("most_keys", [512, 8], ids=["whole layers", "pieces"])
@pytest.mark.parametrize("family", ["roberta", "modernbert"])
def test_compiled_layers_are_exact(tok, family, most_keys, monkeypatch):
    learn = tiny_learner(tok, family, dropout=0.0, texts=TEXTS[:30])
    learn.compiles = True
    monkeypatch.setattr("fasthugs.model.fast.layouts.MOST_WRITTEN_OUT_KEYS", most_keys)
    with torch.compiler.set_stance(force_backend="eager"):  # traces as ever, and spares the C++ compiler's minute
        check_against_stock(learn)


@pytest.mark.parametrize("family", FAST)
def test_rounding_the_shapes_up_changes_nothing(tok, family, monkeypatch):
    monkeypatch.setattr(wrapper.WrappedModel, "_needs_few_shapes", lambda self, x: True)
    check_against_stock(learn := tiny_learner(tok, family, dropout=0.0, texts=TEXTS[:30], bs=19, max_seq_len=61))
    x = learn.dls.train.one_pass(0)[0][0]
    with learn.model.evaluating():
        stock = learn.hf_model.base_model(x, attention_mask=(real := x != tok.pad_token_id))[0]
        torch.testing.assert_close(learn.model.states(x)[real], stock[real])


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


def test_ties_are_hits_only_where_argmax_says_so():
    decoder, features = torch.nn.Linear(3, 1500, bias=False), torch.eye(3).repeat(1500, 1)
    decoder.weight.data.zero_()  # the first feature ties everything, the others two tokens each
    decoder.weight.data[[600, 700], 1] = decoder.weight.data[[900, 1100], 2] = 1
    targets = torch.arange(1500).repeat_interleave(3)
    is_hit = decoder(features).argmax(1) == targets
    assert targets[is_hit].tolist() == [0, 600, 900]
    hits = [DeferredLogits(features[rows], decoder).cross_entropy(targets[rows])[1] for rows in (is_hit, ~is_hit)]
    assert hits == [3, 0]


@pytest.mark.parametrize("last_layer", ["sliding_attention", "full_attention"])
@pytest.mark.parametrize("window", [2, 7, 16, 200])
def test_windows_of_any_width_are_exact(tok, window, last_layer):
    kinds = ["sliding_attention", "full_attention", "sliding_attention", last_layer]
    config = tiny_config("modernbert", 0.0, local_attention=window, num_hidden_layers=4, layer_types=kinds)
    check_against_stock(mlm_learner(tiny_dls(tok, TEXTS[:20], max_seq_len=61), config))


def test_what_local_layers_compute_and_keep_is_linear_in_the_length(tok):
    config = tiny_config("modernbert", 0.0, layer_types=["sliding_attention"] * 3, local_attention=128)
    config.max_position_embeddings = 8192
    model = mlm_learner(tiny_dls(tok), config).model

    def cost(length):
        x = torch.randint(5, len(tok), (1, length))
        scored, kept = torch.arange(length)[None] % 7 == 0, []
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.numel()) or saved, lambda x: x),
            torch.profiler.profile(record_shapes=True) as profile,
        ):
            model(x, Batch.of(x, scored, x[scored], 0).targets).sum().backward()
        shapes = [
            event.input_shapes for event in profile.events() if event.name == "aten::scaled_dot_product_attention"
        ]
        return sum(kept), sum(math.prod(query[:3]) * key[2] for query, key, *_ in shapes)

    for short, long in zip(cost(2048), cost(8192)):
        assert 3.5 * short < long <= 4 * short


def first_batch(learn):
    return learn.objective.batch(*learn.dls.train.new(bs=9).one_pass(0)[1], learn.model.vocab.pad_id)


@pytest.mark.parametrize("family", FAST)
def test_bf16_keeps_the_fast_routes_and_rounds_no_worse_than_the_stock_model(tok, family, as_if_large):
    learn = with_lively_weights(tiny_learner(tok, family, dropout=1e-12, texts=TEXTS[:30]))
    model, stock, ours = learn.model.train(), [], []
    for x, y in learn.dls.train.new(bs=9).one_pass(0):  # the rounding of one small batch is mostly luck
        batch, model.autocast = learn.objective.batch(x, y, model.vocab.pad_id), None
        plain = partial(model.stock_forward, batch.ids, batch.targets)
        truth, model.autocast = _outcome(model, plain), torch.bfloat16
        stock.append(_distances(_outcome(model, plain), truth))
        ours.append(_distances(_outcome(model, partial(model, batch.ids, batch.targets, defer=True)), truth))
    assert model(batch.ids, batch.targets, defer=True).features.dtype == torch.bfloat16
    stock, ours = torch.stack(stock).norm(dim=0), torch.stack(ours).norm(dim=0)
    assert 0 < ours[0] < 1.5 * stock[0] and 0 < ours[2:].norm() < 1.5 * stock[2:].norm()
    assert disagreement(model, batch) is None


@pytest.mark.parametrize("family", FAST)
def test_packed_rows_are_exact_and_have_few_shapes(tok, family, as_if_flash):
    (learn := tiny_learner(tok, family, dropout=0.0, texts=TEXTS[:30])).model.captures = False
    check_against_stock(learn)
    assert as_if_flash and all(size % 64 == 0 for size in as_if_flash)


def test_padding_inside_a_row_or_at_a_target_is_not_packed(as_if_flash):
    def packed(ids, scored):
        return Batch.of(torch.tensor([ids]), torch.tensor([scored]).bool(), torch.zeros(1), 0).to(CPU).targets.packed

    assert packed([2, 7, 0], [0, 1, 0]).edges[:2].tolist() == [0, 2]
    assert packed([2, 0, 7], [0, 0, 1]) is None and packed([2, 7, 0], [0, 0, 1]) is None


def test_a_fit_chooses_its_path_once_but_heeds_a_new_hook(tok, monkeypatch):
    learn, calls = tiny_learner(tok, texts=TEXTS[:30]), []
    monkeypatch.setattr(wrapper, "is_untouched", checks := Mock(wraps=wrapper.is_untouched))
    learn.fit(1)
    assert checks.call_count == 1 < learn.state.step
    layer = learn.hf_model.bert.encoder.layer[0]
    learn.fit(1, cbs=At(1, lambda _: layer.register_forward_hook(lambda *_: calls.append(1))))
    assert calls


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_torchs_own_flash_operator_takes_our_call_and_nothing_reads_the_device(tok, family, monkeypatch):
    "Tensors on the meta device have shapes and no values, so any wait for one would raise."
    learn = tiny_learner(tok, family, texts=TEXTS[:30])
    monkeypatch.setattr("fasthugs.train.objective.has_flash_attention", lambda device: True)
    monkeypatch.setattr("fasthugs.model.fast.layouts.suits_flash_attention", lambda device, width: True)
    batch, model = first_batch(learn).to(torch.device("meta"), Room(1024, 64)), learn.model.to("meta").train()
    monkeypatch.setattr(type(model.hf_model.base_model), "rotary_emb", property(lambda _: on_meta), raising=False)

    def on_meta(hidden, positions, kind):  # transformers' own asks for autocast, which this device lacks
        return torch.empty(2, *positions.shape, 8, device="meta")

    learn.loss_func(model(batch.ids, batch.targets), batch.answers).backward()
    assert all(p.grad.shape == p.shape for name, p in model.named_parameters() if "layer" in name)


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_only_a_kernel_that_replaces_a_module_takes_the_stock_path(tok, family):
    loaded = AutoModelForMaskedLM.from_pretrained(tiny_learner(tok, family).save_pretrained("model"))
    learn = mlm_learner(tiny_dls(tok), loaded)
    assert loaded.use_kernels and learn.model.encoder  # transformers sets that by default
    norm = next(module for module in loaded.modules() if isinstance(module, torch.nn.LayerNorm))
    norm.forward = lambda x: x  # which is how the kernels library puts one in
    assert learn.model.encoder is None


@pytest.mark.parametrize("has_bf16", [False, True])
def test_muon_takes_a_shape_and_its_transpose_together_and_bf16_where_it_is_fast(tok, monkeypatch, has_bf16):
    calls, orthogonalised = [], optimizer.orthogonalised
    monkeypatch.setattr(optimizer, "orthogonalised", lambda x: calls.append((*x.shape, x.dtype)) or orthogonalised(x))
    monkeypatch.setattr("fasthugs.train.placement.has_fast_bf16", lambda device: has_bf16)
    tiny_learner(tok, valid_pct=0).pretrain("run", steps=1, optimizer="muon", precision="bf16")
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    assert calls == [(8, 16, 16, dtype), (4, 16, 24, dtype)]
