"A model's tables under other ids."

import pytest
import torch
from helpers import FAMILIES, tiny_config
from transformers import AutoModelForMaskedLM, BertTokenizer

from fasthugs.errors import FasthugsError
from fasthugs.hub import usable_length
from fasthugs.model.fitting import config_for
from fasthugs.surgery.resizing import with_rows
from fasthugs.text.vocabulary.vocab import Vocab

OLD = "[CLS] [PAD] [SEP] [UNK] a b c d e f [MASK]".split()


def vocab_of(words):
    return Vocab(BertTokenizer({word: index for index, word in enumerate(words)}))


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("new", ["[PAD] [UNK] [CLS] [SEP] [MASK] e b", "e [UNK] b [MASK] [SEP] [CLS] a c d f [PAD]"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_tokens_under_other_ids_give_the_same_logits(family, new, tied):
    model = AutoModelForMaskedLM.from_config(config_for(tiny_config(family, tie_word_embeddings=tied), vocab_of(OLD)))
    for weight in model.eval().parameters():
        weight.data.normal_(0, 0.3)
    vocab, kept = vocab_of(new.split()), torch.tensor([OLD.index(word) for word in new.split()])
    moved = with_rows(model, vocab, lambda rows: rows[kept])

    longest = usable_length(model.config)
    x = vocab.tok(["e [MASK] b", "b " * (longest - 2)], padding=True, return_tensors="pt")["input_ids"]
    real = x != vocab.pad_id
    expected = model(kept[x], attention_mask=real).logits[real][:, kept]
    torch.testing.assert_close(moved(x, attention_mask=real).logits[real], expected)
    assert usable_length(moved.config) == longest and len(list(moved.parameters())) == len(list(model.parameters()))
    assert not {p.data_ptr() for p in moved.parameters()} & {p.data_ptr() for p in model.parameters()}


def test_mpnet_refuses_a_word_where_it_expects_padding():
    model = AutoModelForMaskedLM.from_config(config_for(tiny_config("mpnet"), vocab_of(OLD)))
    with pytest.raises(FasthugsError, match="takes id 1 for padding"):
        with_rows(model, vocab_of("[PAD] a [UNK] [CLS] [SEP] [MASK]".split()), lambda rows: rows[:6])
