import numpy as np
import pytest
import torch
from helpers import TEXTS
from hypothesis import given
from hypothesis import strategies as st

from fasthugs.data.transforms import KeyedIds
from fasthugs.lm import FasthugsError, MLMTokensLabels
from fasthugs.text.randomness import random_bits


def prefer_even_ids(draw):
    return draw.ids % 2 == 0


STRATEGIES = ["token", "word", "span", prefer_even_ids]


def masked(masker, ids, seed=0):
    return masker(KeyedIds(ids, random_bits(seed, np.arange(len(ids)))))


def batch_of(tok, texts):
    return tok(texts, padding=True, return_tensors="pt")["input_ids"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_properties_of_any_batch(any_tok, strategy):
    special = torch.tensor(any_tok.all_special_ids)
    maskers = [MLMTokensLabels(any_tok, rate, strategy=strategy) for rate in (0.01, 0.15, 0.5, 1)]

    @given(
        st.lists(st.lists(st.integers(0, len(any_tok) - 1), max_size=40), min_size=1, max_size=6),
        st.sampled_from(maskers),
        st.integers(0, 99),
    )
    def check(rows, masker, seed):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor([2, *row, 3]) for row in rows], batch_first=True)
        before = ids.clone()
        x, y = masked(masker, ids, seed)
        targets, maskable = y != -100, ~torch.isin(ids, special)
        assert torch.equal(ids, before) and torch.equal(torch.where(targets, y, x), ids)
        assert not (targets & ~maskable).any()
        assert torch.equal(targets.any(1), maskable.any(1))
        assert not torch.isin(x[targets & (x != any_tok.mask_token_id)], special).any()
        if strategy not in ("word", "span"):
            wanted = maskable.sum(1).double() * masker.options.mlm_probability
            assert ((targets.sum(1) >= wanted.floor()) & (targets.sum(1) <= wanted.ceil())).all()
        wider = masked(masker, torch.nn.functional.pad(ids, (0, 5)), seed)
        assert torch.equal(wider[0][:, :-5], x) and torch.equal(wider[1][:, :-5], y)

    check()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("rate", [0.15, 0.4])
def test_the_rate_and_the_80_10_10_split(any_tok, strategy, rate):
    ids = batch_of(any_tok, TEXTS).repeat(10, 1)
    x, y = masked(MLMTokensLabels(any_tok, rate, strategy=strategy), ids)
    targets = y != -100
    assert targets.sum() / (ids > 4).sum() == pytest.approx(rate, abs=0.004)
    assert (x[targets] == any_tok.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.015)
    assert (x[targets] == y[targets]).float().mean() == pytest.approx(0.1, abs=0.01)


def test_every_position_is_equally_likely(tok):
    ids = torch.tensor([[2, *range(10, 30), 3]]).repeat(5000, 1)
    shares = (masked(MLMTokensLabels(tok), ids)[1] != -100).float().mean(0)[1:-1]
    assert (shares - 0.15).abs().max() < 0.02


def check_whole_words(tok, strategy):
    texts = [text for text in TEXTS if "'" not in text]
    encoded = tok(texts, padding=True, return_tensors="pt")
    targets = masked(MLMTokensLabels(tok, strategy=strategy), encoded["input_ids"])[1] != -100
    split_words = 0
    for row, row_targets in enumerate(targets.tolist()):
        words = {}
        for word, is_target, token in zip(encoded.word_ids(row), row_targets, encoded["input_ids"][row].tolist()):
            if word is not None and token != tok.unk_token_id:
                words.setdefault(word, []).append(is_target)
        assert all(len(set(word)) == 1 for word in words.values()), texts[row]
        split_words += sum(len(word) > 1 and word[0] for word in words.values())
    assert split_words > 20


@pytest.mark.parametrize("strategy", ["word", "span"])
def test_words_are_masked_whole(any_tok, strategy):
    check_whole_words(any_tok, strategy)


@pytest.mark.download
@pytest.mark.parametrize(
    "name", ["google/bert_uncased_L-2_H-128_A-2", "distilbert/distilroberta-base", "albert/albert-base-v2"]
)
def test_words_of_real_tokenizers_are_masked_whole(name):
    from transformers import AutoTokenizer

    check_whole_words(AutoTokenizer.from_pretrained(name), "word")


@pytest.mark.parametrize(
    "text", ["我们今天在图书馆里读了很多有意思的书" * 3, "วันนี้เราอ่านหนังสือที่น่าสนใจหลายเล่มในห้องสมุด " * 2]
)
def test_a_sentence_without_spaces_is_not_one_word(any_tok, text):
    ids = batch_of(any_tok, [text] * 300)
    _, y = masked(MLMTokensLabels(any_tok, strategy="word"), ids)
    shares = (y != -100).sum(1) / (ids > 4).sum(1)
    assert shares.max() < 0.35 and shares.mean() == pytest.approx(0.15, abs=0.02)
    assert all("\ufffd" not in any_tok.decode(row[row != -100]) for row in y)  # no half characters


def test_spans_have_spanberts_lengths(tok):
    ids = batch_of(tok, ["the " * 500] * 200)
    targets = masked(MLMTokensLabels(tok, 0.1, strategy="span"), ids)[1] != -100
    spans = (targets[:, 1:] & ~targets[:, :-1]).sum()
    assert targets.sum() / spans == pytest.approx(3.8, abs=0.35)


def test_a_strategy_of_ones_own(tok):
    y = masked(MLMTokensLabels(tok, 0.1, strategy=prefer_even_ids), batch_of(tok, TEXTS))[1]
    assert (y[y != -100] % 2 == 0).all()
    with pytest.raises(FasthugsError, match="shape"):
        MLMTokensLabels(tok, strategy=lambda draw: [1])(batch_of(tok, TEXTS))


@pytest.mark.parametrize(
    "options",
    [
        {"mlm_probability": 0},
        {"mlm_probability": 15},
        {"mlm_probability": float("nan")},
        {"random_token_prob": -0.1},
        {"mask_token_prob": 0.95},
        {"strategy": "words"},
    ],
)
def test_bad_options_are_named(tok, options):
    with pytest.raises(FasthugsError, match=next(iter(options))):
        MLMTokensLabels(tok, **options)
