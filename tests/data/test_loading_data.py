import pickle
import random
from collections import Counter

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.text.data import SortedDL
from helpers import TEXTS, original_rows, tiny_dls
from hypothesis import given
from hypothesis import strategies as st

from fasthugs.data.batching import BatchOrder
from fasthugs.data.rows import Rows
from fasthugs.lm import (
    AddSpecialTokens,
    ColReader,
    DataBlock,
    Datasets,
    FasthugsError,
    FasthugsWarning,
    MLMBlock,
    MLMDataLoaders,
    MLMTokenizer,
    MLMTokensLabels,
    ShuffledSortedDL,
)
from fasthugs.text.storage.store import MemoryStore
from fasthugs.text.vocabulary.tokenizing import Ragged, SpecialTokens


def listed(dl):
    return [(x.tolist(), y.tolist()) for x, y in dl]


def hand_built(tok, items=TEXTS, dl_type=ShuffledSortedDL, **kwargs):
    dsets = Datasets(
        items, [[MLMTokenizer(tok), AddSpecialTokens(tok)]], splits=[range(len(items)), range(8)], dl_type=dl_type
    )
    return dsets.dataloaders(bs=16, after_batch=MLMTokensLabels(tok), **kwargs)


def test_every_way_in_gives_the_same_batches(any_tok, corpus):
    frame, options = pd.DataFrame({"n": 1, "text": TEXTS}), {"max_seq_len": 48, "valid_pct": 0}
    block = DataBlock(
        MLMBlock(any_tok, max_seq_len=48), get_x=ColReader("text"), splitter=lambda _: (range(len(TEXTS)), [0])
    )
    padded_ids = datasets.Dataset.from_dict(dict(any_tok(TEXTS, padding=True)))
    expected = listed(tiny_dls(any_tok, valid_pct=0).train)
    for dls in [
        MLMDataLoaders.from_df(frame, any_tok, **options),
        MLMDataLoaders.from_files(corpus, any_tok, **options),
        MLMDataLoaders.from_dataset(datasets.Dataset.from_pandas(frame), any_tok, **options),
        MLMDataLoaders.from_dataset(padded_ids, any_tok, **options),
        MLMDataLoaders.from_texts(any_tok(TEXTS, add_special_tokens=False)["input_ids"], any_tok, **options),
        block.dataloaders(frame, bs=16),
        hand_built(any_tok, max_seq_len=48),
        hand_built(any_tok, max_seq_len=48, num_workers=2),
    ]:
        assert listed(dls.train) == expected


@given(
    st.lists(st.integers(1, 60), max_size=200), st.integers(1, 20), st.none() | st.integers(60, 400), st.integers(0, 9)
)
def test_every_row_comes_once_within_the_batch_size(lengths, bs, max_tokens, seed):
    lengths = np.array(lengths, np.uint8)
    order = BatchOrder(lengths, bs, max_tokens)
    batches = list(order.one_pass(seed))
    assert len(batches) == len(order) and sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    assert all(
        len(rows) * int(lengths[rows].max()) <= max_tokens if max_tokens else len(rows) <= bs for rows in batches
    )
    assert max_tokens or len(batches) == -(-len(lengths) // bs)


def test_little_padding_and_new_batch_mates():
    lengths = np.random.default_rng(0).gamma(2.5, 42, 5000).clip(8, 256).astype(int)
    first, second = (list(BatchOrder(lengths, 64).one_pass(seed)) for seed in (1, 2))
    assert 1 - lengths.sum() / sum(len(rows) * lengths[rows].max() for rows in first) < 0.05
    batch_of = {row: index for index, rows in enumerate(second) for row in rows}
    again = sum(n * (n - 1) for rows in first for n in Counter(map(batch_of.get, rows)).values())
    assert again / (5000 * 63) < 0.5


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(0, 40)), min_size=1, max_size=8),
    st.sampled_from([4, 5, 17, 255, 256, 258]),
    st.sampled_from(["single", "pairs", "join"]),
)
def test_windows_lose_no_token(sizes, max_seq_len, mode):
    documents = np.split(np.arange(10, 10 + np.sum(sizes)), np.cumsum(np.sum(sizes, 1))[:-1])
    store = MemoryStore(Ragged.of(documents, [a for a, _ in sizes] if mode == "pairs" else None))
    frame = SpecialTokens([[1], [2]], [[1], [2], [2]], True)
    rows = Rows([(store, np.arange(len(store)))], frame, max_seq_len, join=mode == "join")
    framed = frame.apply(rows.take(np.arange(len(rows.lengths))))
    assert framed.lengths.tolist() == rows.lengths.tolist() and framed.lengths.max() <= max_seq_len
    assert all(row[0] == 1 and row[-1] == 2 for row in framed)
    assert sorted(framed.ids[framed.ids > 2]) == store.tokens.tolist()
    if mode == "join":
        assert (framed.lengths[:-1] == max_seq_len).all() and (framed.ids == 2).sum() == len(framed) + len(store) - 1
    if mode == "pairs":
        firsts = {token for document, (a, _) in zip(documents, sizes) for token in document[:a]}
        assert {token for row in framed for token in row[1 : row.tolist().index(2)]} == firsts


def test_training_batches_change_and_validation_does_not(tok):
    dls = tiny_dls(tok)
    assert listed(dls.train) != listed(dls.train)
    assert Counter(original_rows(dls.train)) == Counter(original_rows(dls.train))
    assert listed(dls.valid) == listed(dls.valid)
    in_order = dls.train.new(shuffle=False)
    assert original_rows(in_order) == original_rows(in_order) and listed(in_order) != listed(in_order)


def test_no_global_generator_is_touched(tok):
    def states():
        return (
            random.getstate(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            torch.get_rng_state().tolist(),
        )

    before = states()
    dls = tiny_dls(tok)
    listed(dls.train), listed(dls.train.new(num_workers=1)), dls.show_batch(unique=True)
    assert states() == before


def test_a_pickle_does_not_grow_with_the_corpus(tok):
    small, large = (
        tiny_dls(tok, [f"{text} {i}" for i in range(n) for text in TEXTS], rules=lambda t: t.lower(), valid=TEXTS * n)
        for n in (1, 40)
    )
    listed(large.train)
    assert len(pickle.dumps(large)) < len(pickle.dumps(small)) + 200
    assert listed(pickle.loads(pickle.dumps(large)).valid) == listed(large.valid)


def documents(dataset):
    return Counter(tuple(item[0].tolist()) for item in dataset)


def test_copies_and_windows_stay_on_one_side(tok):
    dls = tiny_dls(tok, TEXTS * 3, valid_pct=0.2, max_seq_len=8)
    assert len(dls.valid_ds) == 54 and not documents(dls.train_ds) & documents(dls.valid_ds)
    deduped = tiny_dls(tok, TEXTS * 3, valid_pct=0.2, dedupe=True)
    assert (len(deduped.train_ds), len(deduped.valid_ds)) == (102, 18)
    overlapping = tiny_dls(tok, TEXTS * 3, valid_pct=0.2, allow_overlap=True)
    assert documents(overlapping.train_ds) & documents(overlapping.valid_ds)
    with pytest.warns(FasthugsWarning, match="Left 10 document"):
        assert len(tiny_dls(tok, valid=TEXTS[:10]).train_ds) == len(TEXTS) - 10


def test_corpora_are_mixed_by_weight(tok):
    sources = [
        [f"the {'a ' * (i % 30)}{'b ' * (i // 30)}" for i in range(600)],
        [f"if {'b ' * (i % 7)}{'a ' * (i // 7)}" for i in range(30)],
    ]
    dls = MLMDataLoaders.from_source(sources, tok, weights=[1, 3], valid_pct=0, max_tokens=200, max_seq_len=64)
    epochs = [original_rows(dls.train) for _ in range(12)]
    is_small = {row: row[1] == tok.convert_tokens_to_ids("if") for rows in epochs for row in rows}
    assert sum(len(row) for row in epochs[0] if is_small[row]) / sum(map(len, epochs[0])) == pytest.approx(
        0.75, abs=0.02
    )
    assert len(is_small) == 630 and all(x.numel() <= 200 for x, _ in dls.train)


def test_only_the_ratio_of_the_weights_counts(tok):
    def rows(*weights):
        dls = MLMDataLoaders.from_source([TEXTS[:9], TEXTS[9:20]], tok, weights=weights, valid_pct=0, max_seq_len=64)
        return original_rows(dls.train)

    assert rows(1e-320, 3e-320) == rows(1, 3) != rows(1, 1e-320)


def test_pairs_are_framed_as_the_tokenizer_does(any_tok):
    pairs = [(a[:40], b[:30]) for a, b in zip(TEXTS, TEXTS[1:])]
    expected = sorted(map(tuple, any_tok(*map(list, zip(*pairs)))["input_ids"]))
    from_df = MLMDataLoaders.from_df(pd.DataFrame(pairs, columns=["q", "a"]), any_tok, text_col=("q", "a"), valid_pct=0)
    assert sorted(original_rows(from_df.train)) == sorted(original_rows(hand_built(any_tok, pairs).train)) == expected


def test_the_default_length_is_the_models(tok, checkpoint):
    long = ["the " * 2000, "a " * 2000]
    assert MLMDataLoaders.from_texts(long, checkpoint).one_batch()[0].shape[1] == 66
    assert MLMDataLoaders.from_texts(long, tok).one_batch()[0].shape[1] == 512


def test_under_another_loader(checkpoint):
    def pad(items):
        return [(row,) for row in torch.nn.utils.rnn.pad_sequence([row for (row,) in items], batch_first=True)]

    dls = hand_built(checkpoint, [text[:60] for text in TEXTS], SortedDL, before_batch=pad, num_workers=0)
    assert listed(dls.valid) == listed(dls.valid) and (dls.one_batch()[1] != -100).any()
    with pytest.raises(FasthugsError, match="ShuffledSortedDL"):
        listed(hand_built(checkpoint, TEXTS, SortedDL, before_batch=pad, num_workers=0).train)


def test_users_item_transforms_run_on_each_row(tok):
    dls = hand_built(tok, after_item=lambda row: row[:5])
    assert {len(row) for row in original_rows(dls.train)} == {5}


def test_decoding_and_showing(tokenizers, capsys):
    text = "<script>alert(1)</script> \x1b[31m & more text to be masked in this row"
    dls = tiny_dls(tokenizers["bpe"], [text], valid_pct=0, max_seq_len=128)
    assert dls.decode_batch(dls.one_batch())[0][0] == text
    rows = dls.show_batch(unique=True, show=False)
    assert "<script" not in rows._repr_html_() and "&lt;" in rows._repr_html_()
    dls.show_batch(unique=True)
    printed = capsys.readouterr().out
    assert "[MASK] ->" in printed and "<span" not in printed and "\x1b" not in printed


@pytest.mark.parametrize(
    "texts, options, message",
    [
        ([], {}, "empty"),
        ("one string", {}, "single str"),
        (TEXTS, {"max_seq_len": 100}, "at most 66"),
        (TEXTS, {"max_seq_len": 2}, "no room"),
        (TEXTS, {"max_tokens": 20, "max_seq_len": 40}, "less than one row"),
        (TEXTS, {"max_tokens": 200, "bs": 4}, "one of them"),
        (TEXTS, {"valid_pct": 10}, "valid_pct"),
        (TEXTS, {"max_len": 10}, "did you mean 'max_seq_len'"),
        (TEXTS, {"valid": "gone.csv"}, "gone.csv"),
        ([[5, 9999]], {}, "9999"),
        ([[5, 4, 6]], {}, "MASK"),
        (["a", ("b", "c")], {}, "mixes"),
    ],
)
def test_bad_input_is_named(checkpoint, texts, options, message):
    with pytest.raises(FasthugsError, match=message):
        MLMDataLoaders.from_texts(texts, checkpoint, **options)
