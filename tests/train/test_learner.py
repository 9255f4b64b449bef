import math
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from fastai.callback.training import GradientAccumulation
from fastai.metrics import accuracy
from fastai.optimizer import Adam
from helpers import TEXTS, UNSEEN, At, Watch, same_weights, tiny_config, tiny_dls, tiny_learner, weights
from transformers import AutoModel, AutoModelForMaskedLM, BertTokenizer, GPT2Config

from fasthugs.lm import (
    CSVLogger,
    DataBlock,
    EarlyStoppingCallback,
    FasthugsError,
    FasthugsWarning,
    GradientClip,
    MLMBlock,
    SaveModelCallback,
    load_learner,
    mlm_learner,
)


@pytest.mark.parametrize("method", ["fit", "fit_one_cycle", "fit_flat_cos", "fine_tune"])
def test_fastais_ways_to_fit_lower_the_loss(tok, method):
    learn = tiny_learner(tok)
    before = learn.validate()[0]
    getattr(learn, method)(4, 2e-2)
    assert learn.validate()[0] < before - 0.2
    assert len(learn.recorder.plot_loss().lines) >= 2


def test_metrics_are_per_target_whatever_the_batch_size(tok):
    learn = tiny_learner(tok, valid_pct=0.3)
    learn.fit(2, 2e-2)
    logits, answers = [], []
    for x, y in learn.dls.valid:
        logits.append(learn.hf_model.eval()(x, attention_mask=x != 0).logits[y != -100])
        answers.append(y[y != -100])
    loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.cat(answers)).item()
    expected = [loss, accuracy(torch.cat(logits), torch.cat(answers)).item(), math.exp(loss)]
    for sizes in ({}, {"bs": 1}, {"bs": 7, "shuffle": True}, {"max_tokens": 300}):
        assert list(learn.validate(dl=learn.dls.valid.new(**sizes))) == pytest.approx(expected, rel=1e-5)
    learn.metrics, learn.loss_func = [accuracy, *learn.metrics], torch.nn.CrossEntropyLoss(label_smoothing=0.5)
    assert list(learn.validate()[1:]) == pytest.approx([expected[1], *expected[1:]], rel=1e-5)


def test_looking_leaves_training_alone_and_a_second_fit_goes_on(tok):
    plain, curious, watches = tiny_learner(tok), tiny_learner(tok), (Watch(), Watch())
    plain.fit(2, cbs=watches[0])
    before = weights(curious)
    curious.dls.show_batch(), list(curious.dls.train), curious.show_results(), curious.summary()
    assert curious.lr_find(num_it=30).valley > 0 and same_weights(weights(curious), before)
    for _ in range(2):
        curious.fit(1, cbs=watches[1])
    half = len(plain.dls.train)
    assert watches[0].seen == watches[1].seen and watches[0].seen[:half] != watches[0].seen[half:]


def test_validating_in_the_middle_of_an_epoch_changes_nothing(tok):
    results = []
    for cbs in ([], [At(3, lambda learn: results.append(learn.validate()))]):
        torch.manual_seed(0)
        learn = tiny_learner(tok)
        learn.fit(1, 1e-2, cbs=cbs)
        results.append((weights(learn), list(learn.recorder.values[0])))
    assert len(results[1]) == 3 and same_weights(results[0][0], results[2][0]) and results[0][1] == results[2][1]


def test_get_preds_locates_each_target(tok):
    learn, texts = tiny_learner(tok), [text[: 20 + i] for i, text in enumerate(TEXTS[:40])]
    preds, ids = learn.get_preds(dl=learn.dls.test_dl(texts), top_k=3), tok(texts)["input_ids"]
    assert [ids[row][at] for row, at in zip(preds.row, preds.position)] == preds.answer.tolist()
    assert preds.row.unique().tolist() == list(range(40)) and preds.top_ids.shape == preds.top_probs.shape == (
        len(preds.row),
        3,
    )


def test_fill_mask_and_predict(tok):
    learn = tiny_learner(tok)
    answers = learn.fill_mask("the [MASK] of a [MASK] [SEP]", top_k=2)
    assert answers["mask"].tolist() == [0, 0, 1, 1] and answers["sequence"].str.count("MASK").eq(1).all()
    _, ids, probabilities = learn.predict("the [MASK] of a [MASK] [SEP]")
    assert ids.tolist() == answers["token_id"][::2].tolist() and probabilities.shape == (2, len(tok))
    for text, message in (("no mask", "has no mask"), ("a " * 99 + "[MASK]", "shorten")):
        with pytest.raises(FasthugsError, match=message):
            learn.fill_mask(text)


def test_save_load_and_export(tok):
    learn = tiny_learner(tok, cache_dir="cache", rules=lambda text: text.strip(), token="hf_secret")
    learn.to_bf16().fit(1, 1e-2)
    learn.to_fp32().save("one")
    saved, figures = weights(learn), learn.test(UNSEEN[:9])
    learn.fit(1, 1e-2)
    learn.load("one").export()
    assert same_weights(weights(learn), saved) and learn.opt.opt.state
    assert b"hf_secret" not in Path("export.pkl").read_bytes() + pickle.dumps(learn.dls)
    shutil.rmtree("cache")
    with pytest.warns(UserWarning, match="pickle"):
        loaded = load_learner("export.pkl")
    assert loaded.fill_mask("a [MASK]").equals(learn.fill_mask("a [MASK]")) and loaded.test(UNSEEN[:9]) == figures


@pytest.mark.parametrize("method, dtype", [("to_bf16", torch.bfloat16), ("to_fp16", torch.float16)])
def test_mixed_precision_keeps_fp32_weights(tok, method, dtype):
    learn, seen = getattr(tiny_learner(tok), method)(), []
    before = learn.validate()[0]
    learn.fit(2, 2e-2, cbs=[GradientClip(1.0), At(5, lambda learn: seen.append((learn.live.batch.pred, learn.pred)))])
    assert [(getattr(own, "features", own).dtype, given.dtype) for own, given in seen] == [(dtype, torch.float32)]
    assert learn.validate()[0] < before - 0.2
    assert {p.dtype for p in learn.hf_model.parameters()} == {torch.float32}


def test_stock_callbacks(tok):
    best = SaveModelCallback(monitor="perplexity")
    learn = tiny_learner(
        tok, learner={"cbs": [GradientClip(), best, EarlyStoppingCallback("perplexity"), CSVLogger()], "opt_func": Adam}
    )
    learn.fit(3, 5e-3)
    assert learn.validate()[2] == pytest.approx(best.best) and best.best == min(row[3] for row in learn.recorder.values)
    assert list(learn.csv_logger.read_log().columns[2:5]) == ["valid_loss", "accuracy", "perplexity"]
    assert len(learn.csv_logger.read_log()) == 3
    with pytest.raises(FasthugsError, match="TokenAccumulation"):
        tiny_learner(tok).fit(1, cbs=GradientAccumulation(8))


def test_summary_counts_tied_weights_once(tok):
    learn = tiny_learner(tok)
    assert f"Total params: {sum(p.numel() for p in learn.hf_model.parameters()):,}" in learn.summary()


def test_a_data_block_trains_and_tests(checkpoint):
    learn = mlm_learner(DataBlock(MLMBlock(checkpoint)).dataloaders(TEXTS, bs=16))
    learn.pretrain("run", steps=3)
    assert learn.validate(dl=learn.dls.test_dl(UNSEEN[:9])) == learn.test(UNSEEN[:9])
    learn.export()


def test_tiny_corpora_train(tok):
    with pytest.warns(FasthugsWarning, match="too few different documents"):
        lone = tiny_learner(tok, texts=TEXTS[:1])
    for name, learn in {"one": lone, "three": tiny_learner(tok, texts=TEXTS[:3])}.items():
        before = weights(learn)
        learn.fit_one_cycle(2)
        assert learn.pretrain(name, steps=3).step == 3 and not same_weights(weights(learn), before)


def test_a_batch_without_targets_is_harmless(tok):
    learn = tiny_learner(tok, texts=["☃", "☂ ☂", *TEXTS[:4]], bs=1, valid=["☀", TEXTS[9]])
    learn.fit(1)
    assert all(map(math.isfinite, learn.recorder.values[0]))


def test_models_that_do_not_fit_are_refused(tok, tokenizers, checkpoint):
    other = BertTokenizer(
        {piece: index if index < 5 else len(tok) + 4 - index for piece, index in tok.get_vocab().items()}
    )
    cases = [
        (other, checkpoint, "does not fit"),
        (tok, AutoModelForMaskedLM.from_config(tiny_config(vocab_size=50)), "do not fit"),
        (tok, tiny_config(max_position_embeddings=20), "at most 20"),
        (tok, GPT2Config(), "not a masked language model"),
        (tok, AutoModel.from_config(tiny_config()), "AutoModelForMaskedLM"),
        (tok, None, "say which model"),
        (tok, "./no/such/folder", "no folder"),
    ]
    for tokenizer, model, message in cases:
        with pytest.raises(FasthugsError, match=message):
            mlm_learner(tiny_dls(tokenizer), model)


def test_random_weights_follow_the_seed(checkpoint):
    first, again, other = (
        weights(mlm_learner(tiny_dls(checkpoint, seed=seed), pretrained=False)) for seed in (1, 1, 2)
    )
    assert same_weights(first, again) and not same_weights(first, other)


def test_label_smoothing_beside_a_loss_of_ones_own_is_refused(tok):
    with pytest.raises(FasthugsError, match="set it in your loss_func"):
        mlm_learner(tiny_dls(tok), tiny_config(), label_smoothing=0.2, loss_func=torch.nn.CrossEntropyLoss())
