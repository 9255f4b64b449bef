"Less vocabulary and fewer layers."

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FAMILIES, LABELLED, TEXTS, tiny_classifier, tiny_config, tiny_learner, tiny_tagger
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import (
    AlbertTokenizer,
    AutoConfig,
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertTokenizer,
    CamembertTokenizer,
    DebertaV2Tokenizer,
    FunnelConfig,
    LongformerConfig,
    PerceiverTokenizer,
    PreTrainedTokenizerFast,
    RobertaTokenizer,
    XLMConfig,
    XLMRobertaTokenizer,
    pipeline,
)

from fasthugs.hub import usable_length
from fasthugs.lm import FasthugsError, MLMDataLoaders, extend_tokenizer, load_pretrained, mlm_learner, prepare, shrink
from fasthugs.model.export import save_pretrained
from fasthugs.model.families import layers_of
from fasthugs.model.wrapper import Ensemble
from fasthugs.surgery.resizing import layers_to_keep, spaced_layers, with_layers
from fasthugs.text.vocabulary.editing import ids_before_trimming, needed_ids, trimmed
from fasthugs.text.vocabulary.new_tokenizer import save_tokenizer
from fasthugs.text.vocabulary.vocab import Vocab
from tests.cli.test_cli import run  # noqa: F401
from tests.model.test_families import with_lively_weights

CORPUS = [text[:70] for text in TEXTS[:6]] + ["你好 Naïve  \N{SNOWMAN} x"]
SPECIALS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
corpora = st.lists(st.sampled_from(TEXTS) | st.text(max_size=30), min_size=1, max_size=3)


def trimmed_for(tok, corpus):
    vocab = Vocab(tok)
    kept = needed_ids(vocab, set(vocab.encode(corpus).ids.tolist()))
    return trimmed(vocab, kept), kept


def check_same_cut(tok, corpus):
    small, kept = trimmed_for(tok, corpus)
    assert small.convert_ids_to_tokens(range(len(small))) == tok.convert_ids_to_tokens(kept)
    for text in corpus:
        assert [kept[index] for index in small.encode(text, corpus[0])] == tok.encode(text, corpus[0])
    return small, kept


@given(corpus=corpora)
def test_a_corpus_is_cut_as_before(any_tok, corpus):
    small, kept = check_same_cut(any_tok, corpus)
    assert ids_before_trimming(Vocab(small), Vocab(any_tok)) == kept


@given(text=st.text(max_size=40))
def test_a_byte_level_tokenizer_still_round_trips_any_text(tokenizers, text):
    small, _ = trimmed_for(tokenizers["bpe"], ["the name"])
    assert len(small) < 280 and small.decode(small.encode(text, add_special_tokens=False)) == text


def test_new_words_of_known_letters_can_be_spelt(any_tok):
    small, _ = trimmed_for(any_tok, ["the name"])
    assert small.unk_token_id not in small.encode("A quickly typed expression (again).")


def trained_bpe(**marks):
    backend = Tokenizer(models.BPE(unk_token="[UNK]", **marks))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    specials = list(SPECIALS.values())
    backend.train_from_iterator(TEXTS, trainers.BpeTrainer(vocab_size=700, special_tokens=specials, **marks))
    backend.post_processor = processors.Sequence([processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIALS)


@pytest.mark.parametrize("marks", [{"continuing_subword_prefix": "##"}, {"end_of_word_suffix": "</w>"}])
def test_merges_stay_closed_where_pieces_are_marked(marks):
    small, _ = check_same_cut(tok := trained_bpe(**marks), CORPUS)
    assert len(small) < 0.7 * len(tok)


def unigram(entries, **options):
    backend = Tokenizer(models.Unigram([(token, 0.0) for token in SPECIALS.values()] + entries, 1, **options))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIALS)


def test_an_unknown_character_does_not_come_to_beat_the_corpuss_path():
    entries = [("éa", -9.0), ("b", -9.0), ("c", -9.0), ("abc", -1.0), ("worst", -30.0)]
    assert unigram(entries).tokenize("éabc") == ["éa", "b", "c"] != unigram(entries[:-1]).tokenize("éabc")
    check_same_cut(unigram(entries), ["éabc", "abc"])


def test_the_bytes_to_fall_back_on_stay():
    tok = unigram([(f"<0x{byte:02X}>", -5.0) for byte in range(256)] + [("a", -1.0)], byte_fallback=True)
    assert trimmed_for(tok, ["a"])[0].tokenize("é") == ["<0xC3>", "<0xA9>"]


def test_added_words_go_if_unused_and_markers_stay(any_tok):
    tok = extend_tokenizer(any_tok, ["ibuprofen", "aspirin"])
    tok.add_special_tokens({"extra_special_tokens": ["[E1]"]})
    small, _ = check_same_cut(tok, ["take ibuprofen, now"])
    assert not any("aspirin" in piece for piece in small.get_vocab())
    assert small.tokenize("[E1]") == ["[E1]"] and "[E1]" in small.all_special_tokens


def saved(tok, family="bert", folder="large", **changes):
    learn = (
        tiny_learner(tok, family) if not changes else mlm_learner(tiny_learner(tok).dls, tiny_config(family, **changes))
    )
    with_lively_weights(learn)
    return learn.save_pretrained(folder)


def check_same_states(large, small):
    (tok, model), (new_tok, new_model) = (
        (AutoTokenizer.from_pretrained(folder), AutoModelForMaskedLM.from_pretrained(folder))
        for folder in (large, small)
    )
    kept = tok.convert_tokens_to_ids(new_tok.convert_ids_to_tokens(range(len(new_tok))))
    rows, new_rows = (each(CORPUS, padding=True, return_tensors="pt") for each in (tok, new_tok))
    assert torch.equal(torch.tensor(kept)[new_rows["input_ids"]], rows["input_ids"])
    before, after = model(**rows, output_hidden_states=True), new_model(**new_rows, output_hidden_states=True)
    real = rows["attention_mask"].bool()
    assert torch.equal(after.hidden_states[-1][real], before.hidden_states[-1][real])
    torch.testing.assert_close(after.logits[real], before.logits[real][:, kept])
    assert new_model.config.vocab_size == len(new_tok) < 0.8 * len(tok)
    assert new_model.config.pad_token_id == new_tok.pad_token_id
    assert usable_length(new_model.config) == usable_length(model.config)
    assert len(list(new_model.parameters())) == len(list(model.parameters()))


@pytest.mark.parametrize("number, family", list(enumerate(FAMILIES)))
def test_the_hidden_states_are_the_same(tokenizers, number, family):
    shrink(saved(list(tokenizers.values())[number % 3], family), CORPUS, "small")
    check_same_states("large", "small")


@pytest.mark.parametrize("family, tied", [("roberta", True), ("modernbert", False)])
def test_special_tokens_at_the_end_move_with_their_positions(tok, family, tied):
    pieces = tok.convert_ids_to_tokens(range(len(tok)))
    late = BertTokenizer({piece: index for index, piece in enumerate(pieces[5:] + pieces[:5])}, do_lower_case=False)
    shrink(saved(late, family, tie_word_embeddings=tied, max_position_embeddings=len(late) + 64), CORPUS, "small")
    check_same_states("large", "small")
    assert AutoConfig.from_pretrained("small").pad_token_id < 0.8 * late.pad_token_id


def test_robertas_own_tokenizer_keeps_its_frame_and_its_mask(tokenizers):
    model = json.loads(tokenizers["bpe"].backend_tokenizer.to_str())["model"]
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *sorted(model["vocab"], key=model["vocab"].get)[5:], "<mask>"]
    tok = RobertaTokenizer({piece: n for n, piece in enumerate(pieces)}, list(map(tuple, model["merges"])))
    shrink(saved(tok, "roberta"), CORPUS, "small")
    check_same_states("large", "small")
    small = AutoTokenizer.from_pretrained("small")
    assert small.pad_token_id == 1 and small.tokenize("a <mask>.", "b") == tok.tokenize("a <mask>.", "b")
    assert AutoTokenizer.from_pretrained("small", add_prefix_space=True).tokenize("the") == ["Ġthe"]
    assert len(pipeline("fill-mask", model="small")("a <mask>.")) == 5


def test_a_model_that_would_compute_something_else_is_not_written(tok):
    config = json.loads((path := saved(tok, "roberta") / "config.json").read_text())
    path.write_text(json.dumps(config | {"pad_token_id": tok.cls_token_id}))
    with pytest.raises(FasthugsError, match="other hidden states"):
        shrink("large", CORPUS, "small")
    assert not Path("small").exists()


def test_a_classifier_and_a_tagger_keep_their_heads(tok):
    texts = list(LABELLED.text[:5])
    for task, learn in (("text-classification", tiny_classifier(tok)), ("token-classification", tiny_tagger(tok))):
        shrink(learn.save_pretrained(task), texts, f"small-{task}")
        assert pipeline(task, model=f"small-{task}")(texts) == pipeline(task, model=task)(texts)
        assert AutoTokenizer.from_pretrained(f"small-{task}").model_max_length == learn.dls.train.max_seq_len


@given(depth=st.integers(1, 10), period=st.integers(1, 4), data=st.data())
def test_layers_are_as_evenly_spaced_as_their_kinds_allow(depth, period, data):
    kinds, count = [str(n % period == 0) for n in range(depth)], data.draw(st.integers(1, depth))
    allowed = [
        [0, *rest] for rest in combinations(range(1, depth), count - 1) if [kinds[n] for n in rest] == kinds[1:count]
    ]
    distances = [np.square(layers - np.linspace(0, depth - 1, count)).sum() for layers in allowed]
    assert distances[allowed.index(spaced_layers(kinds, count))] == pytest.approx(min(distances))


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "albert"])
def test_the_kept_layers_are_the_old_ones(tok, family):
    large = AutoModelForMaskedLM.from_pretrained(
        saved(tok, family, **{"n_layers" if family == "distilbert" else "num_hidden_layers": 7})
    )
    table = shrink("large", CORPUS, "small", layers=4)
    small, report = AutoModelForMaskedLM.from_pretrained("small", output_loading_info=True)
    assert not any(report.values()) and list(table["layers"]) == [7, 4]
    assert list(table["parameters"]) == [large.num_parameters(), small.num_parameters()]
    for layer, old in zip(layers_of(small), [0, 2, 4, 6], strict=True):
        torch.testing.assert_close(layer.state_dict(), layers_of(large)[old].state_dict(), rtol=0, atol=0)
    assert np.isfinite(load_pretrained("small", "cpu").test(CORPUS)[0])


def test_modernberts_windows_keep_their_pattern(tok):
    shrink(saved(tok, "modernbert", num_hidden_layers=10), CORPUS, "small", layers=5)
    large, small = (AutoModelForMaskedLM.from_pretrained(folder) for folder in ("large", "small"))
    assert small.config.layer_types == large.config.layer_types[:5]
    assert json.loads(Path("small/config.json").read_text())["global_attn_every_n_layers"] == 3
    assert torch.equal(small.model.layers[3].mlp.Wi.weight, large.model.layers[6].mlp.Wi.weight)


@pytest.mark.parametrize(
    "config",
    [
        tiny_config("albert", num_hidden_layers=3),
        XLMConfig(vocab_size=9, emb_dim=8, n_layers=3, n_heads=1),
        LongformerConfig(**FAMILIES["bert"] | {"num_hidden_layers": 3}, attention_window=[4, 8, 16]),
    ],
    ids=lambda config: config.model_type,
)
def test_other_ways_of_stacking_layers(config):
    large, x = AutoModelForMaskedLM.from_config(config).eval(), torch.tensor([[5, 6, 7, 8, 5, 6]])
    states = with_layers(large, [0, 1]).base_model(x)[0]
    torch.testing.assert_close(states, large.base_model(x, output_hidden_states=True).hidden_states[2])
    last = [name for name, _ in large.named_parameters() if ".2." in name]
    skipping = with_layers(large, [0, 2])
    assert all(skipping.get_parameter(name.replace(".2.", ".1.")) is large.get_parameter(name) for name in last)


def test_mistakes_are_named_before_the_corpus_is_read(tok, checkpoint):
    def unread():
        raise AssertionError("the corpus was read")
        yield

    Path("theirs").mkdir(), Path("theirs/notes.txt").touch()
    save_pretrained(Ensemble([tiny_learner(tok, seed=seed).model for seed in (1, 2)]), "ensemble")
    saved(PerceiverTokenizer(), folder="bytes")
    for model, out, options, message in [
        (checkpoint, "small", {"layers": 3}, "has only 2"),
        (checkpoint, "small", {"layers": 0}, "at least 1"),
        (checkpoint, "small", {"text_column": "a"}, "did you mean 'text_col'"),
        (checkpoint, checkpoint, {}, "would replace the input"),
        (checkpoint, "theirs", {}, "not empty"),
        ("ensemble", "small", {}, "is an ensemble"),
        ("bytes", "small", {}, "only such tokenizers can be trimmed"),
    ]:
        with pytest.raises(FasthugsError, match=message):
            shrink(model, unread(), out, **options)
    with pytest.raises(FasthugsError, match="no plain stack"):
        layers_to_keep(FunnelConfig(), 2)
    with pytest.raises(FasthugsError, match="knows no token"):
        shrink(checkpoint, ["\N{SNOWMAN}"], "small")
    assert not Path("small").exists()


def test_no_input_is_replaced(tok, checkpoint):
    tiny_learner(tok).pretrain("run", steps=1)
    shrink("run", CORPUS, "small")
    for model, source, out in (("run", CORPUS, "run/model"), (checkpoint, Path("small/README.md"), "small")):
        with pytest.raises(FasthugsError, match="would replace the input"):
            shrink(model, source, out)


def test_the_command_takes_text_or_a_store(run, checkpoint):  # noqa: F811
    Path("corpus.txt").write_text("\n".join(CORPUS), encoding="utf-8")
    prepare("corpus.txt", checkpoint, "store")
    said = run("shrink", checkpoint, "corpus.txt", "--layers", 1, "--out", "small")
    assert "tokens/s" in said and "needs training" in said
    figures = json.loads(run("shrink", checkpoint, "store", "--out", "small", "--json"))
    assert figures["after"]["vocabulary"] < figures["before"]["vocabulary"] and figures["after"]["layers"] == 2
    check_same_states(checkpoint, "small")
    assert "has only 2" in run("shrink", checkpoint, "corpus.txt", "--layers", 9, "--out", "small", code=1)


@pytest.mark.parametrize("cls", [AlbertTokenizer, CamembertTokenizer, DebertaV2Tokenizer, XLMRobertaTokenizer])
def test_a_unigram_class_loads_what_was_trimmed(tokenizers, cls):
    entries = json.loads(tokenizers["unigram"].backend_tokenizer.to_str())["model"]["vocab"][5:]
    blank = cls()
    specials = [(piece, 0.0) for piece in blank.convert_ids_to_tokens(range(len(blank)))]
    small, kept = check_same_cut(tok := cls(vocab=specials + list(map(tuple, entries))), CORPUS)
    save_tokenizer(small, "small")
    assert [kept[index] for index in AutoTokenizer.from_pretrained("small").encode(CORPUS[-1])] == tok.encode(
        CORPUS[-1]
    )


@pytest.mark.parametrize("columns", [("thing",), ("tags", "thing")])
def test_the_corpus_is_read_by_the_columns_of_training(tok, columns):
    def kept(source, **options):
        shrink("large", source, "small", **options)
        return AutoTokenizer.from_pretrained("small").get_vocab()

    if len(columns) == 2:
        learn = tiny_classifier(tok, text_col=columns)
    else:
        learn = mlm_learner(MLMDataLoaders.from_df(LABELLED, tok, text_col=columns), tiny_config())
    learn.fit_run("large", steps=1)
    assert kept(LABELLED) == kept(LABELLED, text_col=columns) != kept(LABELLED, text_col="text")
    assert kept(LABELLED[["text"]]) == kept(list(LABELLED.text))


def test_tagged_data_is_cut_as_before(run, any_tok):  # noqa: F811
    sentences = {"train": "the object has a class name", "dev": "assignment binds a value", "test": "loops may break"}
    Path("ner").mkdir()
    for part, sentence in sentences.items():
        Path(f"ner/{part}.conll").write_text("".join(f"{word} B-X\n" for word in sentence.split()), encoding="utf-8")
    Path("corpus.csv").write_text("body,other\nexceptions are raised,a b\n", encoding="utf-8")
    large = saved(any_tok)

    def pieces(folder, texts):
        return list(map(AutoTokenizer.from_pretrained(folder).tokenize, texts))

    run("shrink", large, "--tagged", "ner", "--out", "small")
    assert pieces("small", sentences.values()) == pieces(large, sentences.values())
    run("shrink", large, "corpus.csv", "--text-col", "body", "--tagged", "ner/*", "--out", "both")
    texts = [*sentences.values(), "exceptions are raised"]
    assert pieces("both", texts) == pieces(large, texts) != pieces("small", texts)


def test_what_is_missing_is_named(run, checkpoint):  # noqa: F811
    with pytest.raises(FasthugsError, match="no text"):
        shrink(checkpoint, None, "small")
    assert "required: --out;" in run("shrink", checkpoint, "corpus.txt", code=1)
