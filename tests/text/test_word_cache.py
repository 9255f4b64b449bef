import copy
import random
import sys

import pytest
from helpers import TEXTS
from tokenizers import AddedToken, normalizers, pre_tokenizers
from transformers import AutoTokenizer

from fasthugs.text.vocabulary.tokenizing import LiteralTokenizer
from fasthugs.text.vocabulary.word_cache import WordCache

SPACES = [chr(code) for code in range(sys.maxunicode) if chr(code).isspace()]
ODD = [*"\0\x7f\xad\xa8\xb4\u0301\u0600\u0d4e\u180e\u200b\u200d\u2581\ufeff\ufffd\ufdfa中文ΣİßⅣ😀\U000110bd", "\r\n"]
PARTS = [
    *" " * 40,
    *"\n" * 10,
    *SPACES,
    *ODD,
    *"the class of classes 's ' 12 . , <unk> [UNK] [MASK] <mask> [E1] किताब ภาษา".split(),
]


def awkward_texts():
    draw = random.Random(0)
    return [*TEXTS, *("".join(draw.choices(PARTS, k=draw.randrange(12))) for _ in range(20_000))]


def check(tok, is_usable):
    cached, plain, texts = WordCache(tok, {tok.mask_token}), LiteralTokenizer(tok, {tok.mask_token}), awkward_texts()
    expected = [row.tolist() for row in plain(texts)]
    for _ in range(2):
        assert [
            text for text, row, ids in zip(texts, cached(texts), expected, strict=True) if row.tolist() != ids
        ] == []
    assert bool(cached.known) == is_usable


@pytest.mark.parametrize(
    "added, is_usable",
    [
        ([], True),
        ([AddedToken("[E1]", lstrip=True), AddedToken("class", single_word=True)], True),
        (["the class"], False),
        ([AddedToken("[E1]", rstrip=True)], False),
        ([AddedToken(" of", single_word=True)], False),
    ],
)
def test_the_ids_are_those_of_the_tokenizer(any_tok, added, is_usable):
    (tok := copy.deepcopy(any_tok)).add_tokens(added)
    check(tok, is_usable)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "wordpiece"])
def test_tokens_of_spaces_as_in_modernbert(tokenizers, kind):
    (tok := copy.deepcopy(tokenizers[kind])).add_tokens(["  ", "   ", " the"])
    check(tok, kind != "wordpiece")


@pytest.mark.parametrize(
    "normalizer, splitter, is_usable",
    [
        (normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True), True),
        (normalizers.NFKD(), pre_tokenizers.Whitespace(), True),
        (normalizers.BertNormalizer(), pre_tokenizers.ByteLevel(), False),
        (normalizers.Replace("e c", "x"), pre_tokenizers.Whitespace(), False),
        (None, pre_tokenizers.ByteLevel(use_regex=False), False),
        (None, None, False),
    ],
)
def test_other_definitions(tokenizers, normalizer, splitter, is_usable):
    backend = (tok := copy.deepcopy(tokenizers["bpe"])).backend_tokenizer
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    check(tok, is_usable)


@pytest.mark.download
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]
)
def test_published_tokenizers(name):
    check(AutoTokenizer.from_pretrained(name), True)
