"Another vocabulary for a pretrained model."

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import KINDS
from helpers import FAMILIES, TEXTS, tiny_classifier, tiny_config, tiny_dls
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertForPreTraining,
    BertTokenizer,
    PerceiverTokenizer,
    RobertaTokenizer,
    XLMRobertaTokenizer,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode

from fasthugs.cli.main import main
from fasthugs.lm import FasthugsError, FasthugsWarning, evaluate, mlm_learner, prepare, transplant
from fasthugs.model.fitting import config_for
from fasthugs.surgery.grafting import match_tokens
from fasthugs.text.sample import python_reference
from fasthugs.text.vocabulary.vocab import Vocab
from fasthugs.text.vocabulary.words import spellings

FEW = TEXTS[:12]
BERT_SPECIALS = "[PAD] [UNK] [CLS] [SEP] [MASK] "


def numbered(pieces):
    return {piece: index for index, piece in enumerate(pieces)}


def bert_tok(words, **options):
    return BertTokenizer(numbered((BERT_SPECIALS + words).split()), **options)


def roberta_tok():
    "With RoBERTa's ids and its mask last."
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *bytes_to_unicode().values(), "Ġa", "Ġi", "Ġis", "<mask>"]
    return RobertaTokenizer(vocab=numbered(pieces), merges=[("Ġ", "a"), ("Ġ", "i"), ("Ġi", "s")])


def saved(tok, family="bert", folder="old", **changes):
    "Every weight is random, so that none can be mistaken for another."
    model = AutoModelForMaskedLM.from_config(config_for(tiny_config(family, **changes), Vocab(tok)))
    for weight in model.parameters():
        weight.data.normal_(0, 0.3)
    mlm_learner(tiny_dls(tok, FEW), model).save_pretrained(folder)
    return folder


def matched(old, new, texts=FEW):
    "Each new token with the old one that it copies, or with a list of old pieces."
    old, new = Vocab(old), Vocab(new)
    match = match_tokens(old, new, new.frame.apply(new.encode(texts)).ids)
    found = match.same | match.pieces
    return {piece: old.tok.convert_ids_to_tokens(found[index]) for piece, index in new.pieces.items()}


def states(folder, text):
    return AutoModel.from_pretrained(folder)(**AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt"))[0]


@pytest.mark.parametrize(("old_kind", "new_kind"), list(product(KINDS, KINDS)))
def test_old_tokens_spell_the_new_ones(tokenizers, old_kind, new_kind):
    old, new = Vocab(tokenizers[old_kind]), Vocab(tokenizers[new_kind])
    match = match_tokens(old, new, stream := new.frame.apply(new.encode(TEXTS)).ids)
    old_text, new_text = spellings(old), spellings(new)
    for index in set(stream.tolist()) & new_text.keys():
        pieces = [match.same[index]] if index in match.same else match.pieces[index]
        is_part_of_a_character = "\ufffd" in new_text[index].decode(errors="replace")
        expected = b"" if is_part_of_a_character and old_kind != "bpe" else b"".join(new_text[index].split())
        assert b"".join(b"".join(map(old_text.get, pieces)).split()) == expected
    assert old_text[match.same[new.encode([" the"]).ids[-1]]] == b" the"
    assert old_kind != new_kind or match.same == {index: index for index in range(new.size)}


def test_special_tokens_go_by_role_and_markers_by_name():
    old = roberta_tok()
    old.add_special_tokens({"extra_special_tokens": ["[E1]"]})
    found = matched(old, bert_tok("is , ( ##s", extra_special_tokens=["[E2]", "[E1]"]))
    roles = {"[PAD]": "<pad>", "[UNK]": "<unk>", "[CLS]": "<s>", "[SEP]": "</s>", "[MASK]": "<mask>"}
    assert found == roles | {"[E1]": "[E1]", "[E2]": [], "is": "Ġis", ",": ",", "(": ["Ġ", "("], "##s": "s"}


def test_a_word_that_spells_an_old_special_token_is_text():
    pieces = [(piece, -1.0) for piece in "<s> <pad> </s> <unk> ▁ [MASK] ▁[MASK] <mask>".split()]
    found = matched(bert_tok("[ ] mask"), XLMRobertaTokenizer(vocab=pieces))
    assert found["▁[MASK]"] == found["[MASK]"] == ["[", "mask", "]"] and found["<mask>"] == "[MASK]"


def test_pieces_are_normalized_as_the_old_tokenizer_would():
    found = matched(bert_tok("cafe ##s ##e"), bert_tok("Cafés ##ÉS жук", do_lower_case=False))
    assert [found[piece] for piece in ("Cafés", "##ÉS", "жук")] == [["cafe", "##s"], ["##e", "##s"], []]


def test_the_corpus_decides_whether_a_piece_without_a_space_opens_a_word():
    found = matched(bert_tok("a ##a b ##b -"), roberta_tok(), ["ab-ab-ab"])
    assert (found["a"], found["b"], found["Ġa"]) == ("a", "##b", "a")


@pytest.mark.parametrize(("family", "tied"), [*product(FAMILIES, [True]), *product(["bert", "roberta"], [False])])
def test_only_the_tables_change_and_the_folder_has_the_reported_loss(tokenizers, family, tied):
    old = saved(tokenizers["wordpiece"], family, tie_word_embeddings=tied)
    report = transplant(old, FEW, "new", tokenizers["bpe"], valid=TEXTS[20:26], max_seq_len=48)
    before = AutoModelForMaskedLM.from_pretrained(old)
    after, loading = AutoModelForMaskedLM.from_pretrained("new", output_loading_info=True)
    assert not any(loading.values()) and report.parameters == (before.num_parameters(), after.num_parameters())
    for (name, old_weight), weight in zip(before.named_parameters(), after.parameters(), strict=True):
        if len(old_weight) == before.config.vocab_size:
            assert len(weight) == len(tokenizers["bpe"]) and weight.isfinite().all(), name
            the, was = tokenizers["bpe"].vocab["Ġthe"], tokenizers["wordpiece"].vocab["the"]
            assert weight.ndim == 1 or torch.equal(weight[the], old_weight[was]), name
        else:
            assert torch.equal(weight, old_weight), name
    assert evaluate("new", TEXTS[20:26], max_seq_len=48, device="cpu")["loss"] == pytest.approx(report.loss, abs=1e-4)


def test_roberta_keeps_its_positions_and_length_and_gets_no_segment_ids():
    old = saved(roberta_tok(), "roberta", type_vocab_size=1)
    transplant(old, FEW, "new", bert_tok("a is"))
    longest, new_tok = " a is" * 31, AutoTokenizer.from_pretrained("new")
    assert torch.equal(states("new", longest), states(old, longest)) and new_tok.model_max_length == 64
    assert AutoModelForMaskedLM.from_pretrained("new")(**new_tok("a", "is", return_tensors="pt")).logits.shape[2] == 7


def test_the_tokenizer_of_a_shorter_model_does_not_bring_its_limit(checkpoint, tokenizers):
    short = saved(tokenizers["unigram"], folder="short", max_position_embeddings=50)
    transplant(checkpoint, FEW, "new", short, max_seq_len=66)
    assert AutoTokenizer.from_pretrained("new").model_max_length == 66


def test_the_pooler_is_kept(tok):
    BertForPreTraining(config_for(tiny_config(), Vocab(tok))).save_pretrained("old")
    tok.save_pretrained("old")
    transplant("old", FEW, "new", vocab_size=300)
    assert torch.equal(*(AutoModel.from_pretrained(folder).pooler.dense.weight for folder in ("old", "new")))


def test_the_bias_follows_the_training_text_and_never_the_held_out(tok):
    old, new = saved(tok), bert_tok("often seldom never")
    texts = [f"{'often ' * (9 + n % 30)}seldom{' often' * (n // 30)}" for n in range(90)]
    reports = [transplant(old, texts, word, new, valid=[f"{word} " * 20]) for word in ("often", "never")]
    assert reports[0].loss < 0.3 and reports[1].loss > 4
    assert Path("often/model.safetensors").read_bytes() == Path("never/model.safetensors").read_bytes()


def test_a_trained_tokenizer_is_of_the_models_kind_and_case(any_tok):
    report = transplant(saved(any_tok), iter(FEW), "new", vocab_size=400)
    new = AutoTokenizer.from_pretrained("new")
    assert type(new.backend_tokenizer.model) is type(any_tok.backend_tokenizer.model)
    assert new.tokenize("The") != new.tokenize("the") and report.entries == (len(any_tok), len(new))


def test_an_uncased_model_gets_an_uncased_tokenizer():
    transplant(saved(bert_tok("the of a")), FEW, "new", vocab_size=300)
    assert AutoTokenizer.from_pretrained("new").tokenize("THE") == ["the"]


def test_another_script_and_a_single_document_give_finite_weights(checkpoint):
    with pytest.warns(FasthugsWarning, match="too few different documents"):
        report = transplant(checkpoint, ["съешь ещё этих мягких булок"], "new", vocab_size=60)
    assert report.loss is None and report.copied_in_text == 0 and "loss" not in str(report)
    assert all(weight.isfinite().all() for weight in AutoModelForMaskedLM.from_pretrained("new").parameters())


def test_the_command_reports_and_its_folder_trains(checkpoint, corpus, capsys):
    Path("pairs.csv").write_text("a,b\n" + "".join(f"the name {n},is a list of {n}\n" for n in range(40)))
    columns = ["--text-col", "a", "--pair-col", "b"]
    assert main(["transplant", checkpoint, "pairs.csv", *columns, "--vocab-size", "60", "--out", "new", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["tokens_per_word"][1] >= 1 and 0 < report["copied"] < 1 and np.isfinite(report["loss"])
    assert main(["transplant", checkpoint, corpus, "--vocab-size", "400", "--kind", "bpe", "--out", "new"]) == 0
    assert "held-out loss before training" in capsys.readouterr().out
    assert main(["pretrain", corpus, "--model", "new", "--steps", "1", "--device", "cpu", "--out", "run"]) == 0


def test_bad_input_is_refused_before_any_work(checkpoint, corpus, tok, monkeypatch):
    tiny_classifier(tok).save_pretrained("classifier")
    own, mpnet, store = saved(tok, folder="own"), saved(tok, "mpnet"), prepare(FEW, tok, "store").path
    Path("own/text.txt").write_text("the text")
    Path("notes").mkdir(), Path("notes/mine.txt").touch(), Path("link").symlink_to("own")
    words_first = BertTokenizer(numbered(("a b " + BERT_SPECIALS).split()))
    for name in ("load_with_head", "train_tokenizer"):
        monkeypatch.setattr(f"fasthugs.surgery.transplant.{name}", None)
    refusals = [
        ("one place", {"vocab_size": None}),
        ("one place", {"tokenizer": tok}),
        ("kind is for", {"tokenizer": tok, "vocab_size": None, "kind": "bpe"}),
        ("'unigram'", {"kind": "sentencepiece"}),
        ("vocab_size", {"vocab_size": 0}),
        ("at most 66", {"max_seq_len": 128}),
        ("no weights to keep", {"model": "tiny"}),
        ("classifier or a tagger", {"model": "classifier"}),
        ("No file or folder", {"source": "missing.txt"}),
        ("No file or folder", {"valid": "missing.txt"}),
        ("prepared store", {"source": store}),
        ("text_col", {"text_colum": "a"}),
        ("not empty", {"out": "notes"}),
        ("replace the input", {"model": own, "out": "link"}),
        ("replace the input", {"tokenizer": own, "vocab_size": None, "out": own}),
        ("replace the input", {"tokenizer": AutoTokenizer.from_pretrained(own), "vocab_size": None, "out": own}),
        ("replace the input", {"source": "own/text.txt", "out": own}),
        ("no mask token", {"tokenizer": bert_tok("a", mask_token=None), "vocab_size": None}),
        ("cannot be matched", {"tokenizer": PerceiverTokenizer(), "vocab_size": None}),
        ("id 1 for padding", {"model": mpnet, "tokenizer": words_first, "vocab_size": None}),
    ]
    for message, changes in refusals:
        with pytest.raises(FasthugsError, match=message):
            transplant(**{"model": checkpoint, "source": corpus, "out": "new", "vocab_size": 300} | changes)
    assert not Path("new").exists()


def test_a_tokenizer_that_knows_none_of_the_text_is_refused(checkpoint):
    with pytest.raises(FasthugsError, match="knows none of it"):
        transplant(checkpoint, FEW, "new", bert_tok("жук"))


@pytest.mark.download
def test_a_real_model_keeps_much_of_what_it_knew():
    report = transplant(
        "google/bert_uncased_L-2_H-128_A-2", python_reference()[:600], "new", vocab_size=1500, kind="unigram"
    )
    assert report.loss < report.frequency_loss - 0.5 and report.parameters[1] < report.parameters[0] / 5
