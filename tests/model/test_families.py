import pytest
import torch
from helpers import FAMILIES, TEXTS, same_weights, tiny_config, tiny_dls, tiny_learner, weights
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, pipeline

from fasthugs.lm import Callback, mlm_learner
from fasthugs.model.families import family_of


class CompareWithStock(Callback):
    "Checks the loss and the gradients of each training step against the stock model's."

    run_valid, steps_checked = False, 0

    def __init__(self, segments=None, tolerance=1e-5):
        self.segments_of, self.tolerance = segments, tolerance

    def before_batch(self):
        x, y, model = self.xb[0].to(self.device), self.yb[0].to(self.device), self.hf_model
        extra = {"token_type_ids": self.segments_of(x)} if self.segments_of else {}
        self.stock_loss = model(
            input_ids=x, attention_mask=(x != self.model.vocab.pad_id).long(), labels=y, **extra
        ).loss
        self.trained = [p for p in model.parameters() if p.requires_grad]
        self.stock_grads = torch.autograd.grad(self.stock_loss, self.trained, allow_unused=True, materialize_grads=True)

    def before_step(self):
        assert self.pred.shape == (len(self.y), self.hf_model.config.vocab_size)
        assert self.loss.item() == pytest.approx(self.stock_loss.item(), rel=self.tolerance)
        for p, stock in zip(self.trained, self.stock_grads):
            ours = torch.zeros_like(p) if p.grad is None else p.grad
            torch.testing.assert_close(ours, stock, atol=self.tolerance * (0.1 + 10 * stock.abs().max().item()), rtol=0)
        self.steps_checked += 1


def with_lively_weights(learn):
    "At their first values, biases are zero and attention is flat, which would hide mistakes in both."
    generator = torch.Generator().manual_seed(0)
    for p in learn.hf_model.parameters():
        p.data += 0.2 * torch.randn(p.shape, generator=generator).to(p.device)
    return learn


def check_against_stock(learn, **options):
    compare = CompareWithStock(**options)
    with_lively_weights(learn).fit(1, 1e-3, cbs=compare)
    assert compare.steps_checked == len(learn.dls.train) > 1


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_the_stock_models(tok, family, fast):
    learn = tiny_learner(tok, family, dropout=0.0, learner={"fast": fast}, texts=TEXTS[:30])
    assert bool(family_of(learn.hf_model)) == (family != "mpnet")
    check_against_stock(learn)


@pytest.mark.parametrize("family", ["bert", "albert", "electra"])
def test_pairs_get_the_tokenizers_segment_ids(tok, family):
    def segments(x):
        first_sep = (x == tok.sep_token_id).int().argmax(1, keepdim=True)
        return ((torch.arange(x.shape[1]) > first_sep) & (x != tok.pad_token_id)).long()

    encoded = tok(["a b", "the"], ["c", "name of it"], padding=True, return_token_type_ids=True, return_tensors="pt")
    assert torch.equal(segments(encoded["input_ids"]), encoded["token_type_ids"])
    check_against_stock(
        tiny_learner(tok, family, dropout=0.0, texts=list(zip(TEXTS[:15], TEXTS[15:]))), segments=segments
    )


@pytest.mark.parametrize("family", [family for family in FAMILIES if "new-head" not in family and family != "mpnet"])
def test_the_head_sees_targets_only(tok, family):
    learn = tiny_learner(tok, family, texts=TEXTS[:20])
    x, y = learn.dls.one_batch()
    with torch.profiler.profile(record_shapes=True) as profile:
        learn.validate(dl=[(x, y)])
    shapes = {
        tuple(shape)
        for event in profile.events()
        for shape in event.input_shapes
        if len(shape) > 1 and shape[-1] == len(tok)
    }
    assert (int((y != -100).sum()), len(tok)) in shapes and not {(x.numel(), len(tok)), (*x.shape, len(tok))} & shapes


@pytest.mark.parametrize("family", FAMILIES)
def test_freezing_decay_and_export(tok, family):
    learn = tiny_learner(tok, family, texts=TEXTS[:30])
    learn.freeze_to(-2)
    groups, before = learn.opt.param_lists, weights(learn)
    assert len(groups) >= 3 and sorted(id(p) for group in groups for p in group) == sorted(
        map(id, learn.hf_model.parameters())
    )
    frozen = {id(p) for group in groups[:-2] for p in group}
    assert id(learn.hf_model.get_input_embeddings().weight) in frozen
    learn.fit(1, slice(1e-3, 1e-2), wd=0.1)
    changed = {id(p) for name, p in learn.hf_model.named_parameters() if not torch.equal(p, before[name])}
    assert not changed & frozen and all(changed & set(map(id, group)) for group in groups[-2:])
    assert all(
        g["weight_decay"] == (0.1 if p.ndim > 1 else 0) and g["fused"]
        for g in learn.opt.opt.param_groups
        for p in g["params"]
    )

    folder = str(learn.save_pretrained("out"))
    assert same_weights(AutoModelForMaskedLM.from_pretrained(folder).state_dict(), weights(learn))
    assert AutoModelForSequenceClassification.from_pretrained(folder).config.vocab_size == len(tok)
    stock, ours = (
        pipeline("fill-mask", model=folder, device="cpu")("the [MASK] name"),
        learn.fill_mask("the [MASK] name"),
    )
    assert ours["score"].tolist() == pytest.approx([answer["score"] for answer in stock], rel=1e-4)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_rows_fit_a_model_other_than_the_tokenizers(tok, family):
    learn = mlm_learner(tiny_dls(tok, ["the " * 300, "a " * 300], max_seq_len=None), tiny_config(family))
    learn.fit(1)
    assert learn.dls.one_batch()[0].shape[1] == {"bert": 66, "roberta": 65}[family]
