"Our ids are the tokenizer's own, for every kind of tokenizer, and for texts of any length."

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
import transformers
from helpers import TEXTS
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from fasthugs.cli.main import main
from fasthugs.folders import digest
from fasthugs.lm import (
    AddSpecialTokens,
    FasthugsError,
    FasthugsWarning,
    MLMTokenizer,
    extend_tokenizer,
    prepare,
    train_tokenizer,
)
from fasthugs.text.storage.report import report_on
from fasthugs.text.vocabulary import editing as extend
from fasthugs.text.vocabulary import tokenizing
from fasthugs.text.vocabulary.vocab import Vocab
from fasthugs.text.vocabulary.words import WordFinder

SYLLABLES = [a + b for a in "bcd" for b in "aeio"]
SPECIALS = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
KINDS = "wordpiece bpe unigram lowercase roberta word-ends codons esm phobert bertweet bytes python-wordpiece".split()
ADDED = ["[E1]", "[/E1]", "<left>", "<right>", "<Norm>", "aspirin", "Solo"]


def numbered(pieces):
    return {piece: index for index, piece in enumerate(pieces)}


def framed(model, pre_tokenizer, decoder=None):
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoder
    frame = [("[CLS]", 2), ("[SEP]", 3)]
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", frame)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIALS)


@pytest.fixture(scope="session")
def plain(tokenizers, tmp_path_factory):
    "A tokenizer of each of `KINDS`."
    folder = tmp_path_factory.mktemp("vocabularies")

    def written(name, lines):
        (folder / name).write_text("".join(f"{line}\n" for line in lines))
        return str(folder / name)

    inner = [*SYLLABLES, *"abcdeio<>/s"]
    merges = [(word[0], word[1] + end) for word in SYLLABLES for end in ("</w>", "")]
    joined = (
        written("joined.txt", (f"{piece}{end} 9" for piece in inner for end in ("", "@@"))),
        written("codes.txt", (f"{a} {b} 9" for a, b in merges)),
    )
    ends = numbered([*SPECIALS.values(), *(piece + end for piece in inner for end in ("", "</w>"))])
    codons = numbered([*SPECIALS.values(), *(a + b + c for a in "ACGT" for b in "ACGT" for c in "ACGT")])
    pieces = [*SPECIALS.values(), *inner, *(f"##{piece}" for piece in inner)]
    roberta = numbered(["<s>", "<pad>", "</s>", "<unk>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġb", "<mask>"])
    lowercase = copy.deepcopy(tokenizers["wordpiece"])
    lowercase.backend_tokenizer.normalizer = normalizers.BertNormalizer()
    return tokenizers | {
        "lowercase": lowercase,
        "roberta": transformers.RobertaTokenizer(vocab=roberta, merges=[("Ġ", "b")], add_prefix_space=True),
        "word-ends": framed(
            models.BPE(ends, merges, unk_token="[UNK]", end_of_word_suffix="</w>"),
            pre_tokenizers.BertPreTokenizer(),
            decoders.BPEDecoder(),
        ),
        "codons": framed(models.WordLevel(codons, "[UNK]"), pre_tokenizers.Split(Regex("..."), "isolated")),
        "esm": transformers.EsmTokenizer(written("esm.txt", ["<cls>", "<pad>", "<eos>", "<unk>", *"ACGTMK", "<mask>"])),
        "phobert": transformers.PhobertTokenizer(*joined),
        "bertweet": transformers.BertweetTokenizer(*joined),
        "bytes": transformers.PerceiverTokenizer(),
        "python-wordpiece": transformers.BertJapaneseTokenizer(written("pieces.txt", pieces)),
    }


def with_added_tokens(tok):
    tok = copy.deepcopy(tok)
    markers = [
        AddedToken("<left>", lstrip=True, special=True),
        AddedToken("<right>", rstrip=True, special=True),
        AddedToken("<Norm>", normalized=True, special=True),
    ]
    tok.add_special_tokens({"extra_special_tokens": ["[E1]", "[/E1]", *markers]})
    tok.add_tokens(["aspirin", AddedToken("Solo", single_word=True, normalized=False)])
    return tok


def variants(tok):
    added = with_added_tokens(tok)
    return [tok, added, extend_tokenizer(added, ["dbc"])] if tok.is_fast else [tok, added]


def structural(tok):
    "The frame, pad and mask tokens."
    return sorted({*tok.convert_ids_to_tokens(tok(tok.mask_token, tok.mask_token)["input_ids"]), tok.pad_token})


def texts_with(*more):
    words = [*SYLLABLES[:4], "dbc", "the", "MKTAG", "naïve", "你好", "<norm>", " ", " ", "  ", "\n", *ADDED, *more]
    return st.lists(st.sampled_from(words) | st.text(max_size=2), max_size=12).map("".join)


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_the_tokenizers_own(plain, kind):
    for tok in variants(plain[kind]):
        check_ids(tok)


def check_ids(tok):
    tokenize, frame = MLMTokenizer(tok), AddSpecialTokens(tok)
    harmless = texts_with(*sorted(set(tok.all_special_tokens) - set(structural(tok)))).map("ba {}".format)
    barred = set(tok.convert_tokens_to_ids(structural(tok)))

    @given(harmless, harmless, st.sampled_from(["left", "right"]), texts_with(*structural(tok)))
    def check(a, b, side, spelt):
        for texts in ([a], [a, b]):
            own = tok(*texts)["input_ids"]
            padded = tok(*texts, padding="max_length", max_length=len(own) + 3, padding_side=side)["input_ids"]
            for document in (a if len(texts) == 1 else (a, b), own, padded):
                assert frame(tokenize(document)).tolist() == own
        assert frame(tokenize(tok.encode(a, add_special_tokens=False))).tolist() == tok.encode(a)
        assert barred.isdisjoint(tokenize(spelt).tolist())

    check()


@pytest.mark.parametrize("kind", KINDS)
def test_a_spelt_separator_is_text_and_the_marker_beside_it_is_a_marker(plain, kind):
    tok = with_added_tokens(plain[kind])
    for token in structural(tok):
        as_text = tok.encode(token, add_special_tokens=False, split_special_tokens=True)
        ids = MLMTokenizer(tok)(f"[E1]{token}[E1]").tolist()
        assert ids[0] == ids[-1] == tok.convert_tokens_to_ids("[E1]")
        assert ids[1:-1] == as_text or tok.convert_tokens_to_ids(token) in as_text or kind == "esm"
        assert len(ids) > 2


def test_a_tokenizer_that_splits_its_markers_is_obeyed(plain):
    for kind in ("wordpiece", "phobert"):
        tok = with_added_tokens(plain[kind])
        before, tok.split_special_tokens = Vocab(tok).definition_hash, True
        assert MLMTokenizer(tok)("ba [E1]").tolist() == tok.encode("ba [E1]", add_special_tokens=False)
        assert Vocab(tok).definition_hash != before


def test_ready_made_ids_with_a_mask_or_inner_padding_are_refused(tok):
    for stray in (tok.mask_token_id, tok.pad_token_id, tok.cls_token_id):
        with pytest.raises(FasthugsError, match=f"special token id {stray} "):
            MLMTokenizer(tok)([0, 2, 9, stray, 9, 3])
    assert not len(MLMTokenizer(tok)([0, 0, 0]))


@pytest.mark.parametrize("token", ["[SEP]", "[CLS]", "[UNK]", "[MASK]"])
def test_padding_with_a_token_that_rows_hold_is_refused(tok, token):
    with pytest.raises(FasthugsError, match="pads with .* set its pad_token"):
        MLMTokenizer(transformers.BertTokenizer(tok.get_vocab(), pad_token=token))


# From the first release: the fingerprint, the cache key, and the fingerprint with two added tokens.
RELEASED = {
    "wordpiece": ("f3979e5e", "d5ca1d2c", "2117d01f"),
    "bpe": ("b16449b3", "cca84a6f", "1941cd4f"),
    "unigram": ("6b743e18", "e9ec63c0", "15c0aa9b"),
    "lowercase": ("cd7d3364", "e35fd581", "ad84fe63"),
    "roberta": ("f9ee2b01", "f0ccecef", "8cc39298"),
    "word-ends": ("d83b8e04", "558fdf40", "0391b97e"),
    "codons": ("13cfdfff", "1687116c", "c53736bb"),
    "esm": ("7e4f75d1", "071e2f92", "42f487a3"),
    "phobert": ("6ec52353", "4379f249", "26c175a0"),
    "bertweet": ("6ec52353", "fea4af69", "26c175a0"),
    "python-wordpiece": ("646d0764", "f9c3ee78", "bfc5a88e"),
}


@pytest.mark.parametrize("kind", RELEASED)
def test_fingerprints_are_the_released_ones_and_cache_keys_are_not(plain, kind):
    tok = copy.deepcopy(plain[kind])
    vocab = Vocab(tok)
    assert vocab.fingerprint.startswith(RELEASED[kind][0]) and not vocab.definition_hash.startswith(RELEASED[kind][1])
    tok.add_special_tokens({"extra_special_tokens": ["dogs"]})  # a word of the text that is fingerprinted
    tok.add_tokens(["ran"])
    assert Vocab(tok).fingerprint.startswith(RELEASED[kind][2])


def test_the_cache_key_follows_a_python_tokenizers_merges(plain):
    other = copy.deepcopy(plain["phobert"])
    other.bpe_ranks.popitem()
    assert Vocab(other).definition_hash != Vocab(plain["phobert"]).definition_hash


def words_of(tok, text):
    vocab = Vocab(tok)
    ids = vocab.encode([text]).ids
    words = np.split(ids, np.flatnonzero(WordFinder(vocab)(ids[None])[0])[1:])
    return [tok.decode(word).strip() for word in words]


@pytest.mark.parametrize("kind", ["word-ends", "phobert", "bertweet", "bytes", "python-wordpiece"])
def test_words_are_found_under_any_mark(plain, kind):
    words = ["bacedi", "do", "aspirin", "a", "dbca", "[E1]", "cebo"]
    tok = with_added_tokens(plain[kind])
    assert [word for word in words_of(tok, " ".join(words)) if word] == words
    report = report_on([prepare(["bacedi do cebo"], tok, "store")], Vocab(tok))
    assert report.pieces_per_word == len(tok.tokenize("bacedi do cebo")) / 3
    assert (report.advice is None) == (kind == "bytes")


def test_each_residue_is_a_word(plain):
    smiles = transformers.RobertaTokenizer(vocab=numbered("<s> <pad> </s> <unk> <mask> C N O".split()), merges=[])
    assert words_of(plain["esm"], "MK?TA") == ["M", "K", "<unk>", "T", "A"]
    assert words_of(plain["codons"], "ACGTTT") == ["ACG", "TTT"]
    assert words_of(smiles, "CCNO") == ["C", "C", "N", "O"]


def test_inspect_counts_dropped_characters(capsys):
    smiles = transformers.RobertaTokenizer(vocab=numbered("<s> <pad> </s> <unk> <mask> C O".split()), merges=[])
    smiles.add_tokens(["Cl"])
    smiles.save_pretrained("tok")
    for text, rate, lost in [("CCl\nOCO\n", 0, ""), ("CCl\nOCOCCBr\n", 0.2, "Br")]:
        Path("molecules.txt").write_text(text)
        assert main(["inspect", "molecules.txt", "--model", "tok", "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["dropped_rate"], report["dropped_characters"]) == (rate, lost)
        assert "drops 20.0% of the characters, such as B r" in report["advice"] if lost else report["advice"] is None
    prepare("molecules.txt", smiles, "store")
    assert main(["inspect", "store", "--model", "tok", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["dropped_rate"] is None


@pytest.mark.parametrize("kind", ["lowercase", "bpe", "unigram", "phobert", "esm", "bytes"])
def test_unknown_or_normalised_characters_are_not_dropped_ones(plain, kind):
    texts = ["The NAÏVE cafe\u0301, ## 你好\t\u200b \ufffd @@"]
    assert report_on([prepare(texts, plain[kind], "store")], Vocab(plain[kind]), texts).dropped_rate == 0


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram", "roberta", "word-ends"])
def test_extending_keeps_markers_and_their_rules(plain, kind):
    tok = with_added_tokens(plain[kind])
    tok.padding_side = "left"
    extended = extend_tokenizer(tok, ["bacedi"])
    extended.save_pretrained("extended")
    text = f"ba [E1] ce <left> di <right> do <Norm> Solo aspirin {tok.mask_token} a"
    for new in (extended, transformers.AutoTokenizer.from_pretrained("extended")):
        assert sorted(new.all_special_ids) == sorted(tok.all_special_ids) and new.padding_side == "left"
        assert tok.added_tokens_decoder.items() <= new.added_tokens_decoder.items()
        assert new.encode(text) == tok.encode(text) and len(new.tokenize("bacedi")) == 1


def long_samples():
    draw = random.Random(0)
    yield " ".join(TEXTS)[:9000]
    yield "".join(draw.choices([*SYLLABLES, *ADDED, " ", "  ", "\n", "é", "e\u0301", "1", "😀", "[SEP]"], k=3000))
    yield "".join(draw.choices("我们今天在图书馆里读了很多有意思的书，", k=9000))
    yield "".join(draw.choices("ACGT", k=9000))
    yield "ba " + "-" * 5001 + " " * 4000 + "ce" * 2000 + " di"


@pytest.fixture
def small_parts(monkeypatch):
    for name, value in {"_LONG_TEXT": 3000, "_STEP": 1680, "_OVERLAP": 1100, "_MOST_NEW_BYTES": 5000}.items():
        monkeypatch.setattr(tokenizing, name, value)


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_text_gets_the_same_ids_from_its_parts(plain, kind, small_parts, monkeypatch):
    vocab, texts = Vocab(with_added_tokens(plain[kind])), ["ba", *long_samples(), "ce"]
    whole, encode, sizes = vocab.literal(texts), type(vocab.literal).__call__, []
    monkeypatch.setattr(
        type(vocab.literal), "__call__", lambda self, parts: sizes.extend(map(len, parts)) or encode(self, parts)
    )
    assert [row.tolist() for row in vocab.encode(texts)] == [row.tolist() for row in whole]
    sizes.clear()
    store = prepare([(texts[1], texts[3]), (texts[4], "ba")], vocab, "store")
    assert max(sizes) < 3400 and store.splits.tolist() == whole.lengths[[1, 4]].tolist()
    assert MLMTokenizer(vocab)(texts[1]).numpy().dtype == np.int64


@pytest.mark.parametrize("tail", ["", " ba" * 1000])
def test_a_long_run_of_one_sign_is_cut_as_a_whole_one_is(small_parts, tail):
    "Unigram puts what is left over at the start of the run, far from the end that decides it."
    pieces = [*((token, 0) for token in SPECIALS.values()), *((p, -8.0) for p in ("▁", "b", "a", "-", "---", "-" * 16))]
    tok = framed(models.Unigram(pieces, 1), pre_tokenizers.Metaspace())
    for length in range(9000, 9008):
        text = "ba " * 1000 + "-" * length + tail
        assert MLMTokenizer(tok)(text).tolist() == tok.encode(text, add_special_tokens=False)


def test_a_long_genome_keeps_its_reading_frame(plain, small_parts):
    bases = "".join(random.Random(0).choices("ACGT", k=7001))
    tok, genome = plain["codons"], bases + "N" * 6001 + bases + "A" * 6000 + bases
    assert MLMTokenizer(tok)(genome).tolist() == tok.encode(genome, add_special_tokens=False)


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_training_on_a_line_without_spaces(kind, small_parts):
    genome = "".join(random.Random(0).choices("ACGT", k=50_000)) + "N"
    with pytest.warns(FasthugsWarning, match=f"learns from {3 if kind == 'unigram' else 10}% of it"):
        tok = train_tokenizer([genome], 300, kind=kind)
    assert tok.decode(tok.encode("NACGTN"), skip_special_tokens=True) == "NACGTN"


def test_a_trainer_gets_the_same_words_and_none_that_is_long(small_parts):
    prose = " ".join(TEXTS[:8] * 20)
    assert sorted(" ".join(tokenizing.training_parts([prose])).split()) == sorted(prose.split())
    assert (
        train_tokenizer([prose], 400).get_vocab()
        == train_tokenizer(prose.replace(" ", "\0 ").split("\0"), 400, valid_pct=0).vocab
    )
    assert list(map(len, tokenizing.training_parts(["A" * 600]))) == [256, 256, 88]


def test_a_kept_tokenizer_knows_its_texts_by_the_released_hash():
    texts = ['say "你好" 😀 ' * 100_000, "a\\b"]
    train_tokenizer(texts, 300, keep_in="tok")
    assert json.loads(Path("tok/trained-with.json").read_text())["text"] == digest(texts)


def test_counting_words_forgets_only_those_seen_once(monkeypatch):
    monkeypatch.setattr(extend, "_MOST_WORDS_HELD", 10)
    counts = extend._word_counts(f"common rare{n} common" for n in range(100))
    assert counts["common"] == 200 and len(counts) <= 10


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_an_absurd_vocab_size_is_refused(kind):
    with pytest.raises(FasthugsError, match="vocab_size is 1,000,000,000,000; give at most"):
        train_tokenizer(TEXTS, 10**12, kind=kind)
