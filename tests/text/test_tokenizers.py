import pytest
import torch
from helpers import FAMILIES, TEXTS, tiny_config, tiny_dls, tiny_learner
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertTokenizer, EsmTokenizer

from fasthugs.lm import AddSpecialTokens, FasthugsError, MLMTokenizer, extend_tokenizer, mlm_learner, train_tokenizer

REAL = [
    "google/bert_uncased_L-2_H-128_A-2",
    "distilbert/distilroberta-base",
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
]
SPELT = "<s>old</s> <pad> <mask> [CLS] [SEP] [MASK][PAD]"


def check_matches_the_tokenizer(tok):
    tokenize, frame = MLMTokenizer(tok), AddSpecialTokens(tok)
    texts = [*TEXTS[:20], "  two  spaces,\n\n      a tab\tand naïve 你好 "]
    assert [row.tolist() for row in frame(tokenize(texts))] == tok(texts)["input_ids"]
    assert frame(tokenize((texts[0], texts[1]))).tolist() == tok(texts[0], texts[1])["input_ids"]
    assert not set(tokenize(SPELT).tolist()) & (set(tok.all_special_ids) - {tok.unk_token_id})


def check_extension(tok):
    extended = extend_tokenizer(tok, ["thrombocytopenia", "ol"])
    extended.save_pretrained("extended")
    for new in (extended, AutoTokenizer.from_pretrained("extended")):
        assert len(new.tokenize("the thrombocytopenia")) == len(tok.tokenize("the")) + 1
        assert new(["they involve tools", *TEXTS])["input_ids"] == tok(["they involve tools", *TEXTS])["input_ids"]
        assert (
            new.decode(new.encode("a thrombocytopenia, then"), skip_special_tokens=True) == "a thrombocytopenia, then"
        )
        assert tok.get_vocab().items() <= new.get_vocab().items()
        assert MLMTokenizer(new)("a thrombocytopenia").tolist() == new.encode(
            "a thrombocytopenia", add_special_tokens=False
        )


def test_trained_tokenizers(any_tok):
    check_matches_the_tokenizer(any_tok)
    check_extension(any_tok)


@pytest.mark.download
@pytest.mark.parametrize("name", REAL)
@pytest.mark.slow
def test_real_tokenizers(name):
    tok = AutoTokenizer.from_pretrained(name)
    check_matches_the_tokenizer(tok)
    if "xlm" not in name:  # its quarter of a million pieces make this slow, and ALBERT's are of the same kind
        check_extension(tok)


@pytest.mark.download
def test_extending_a_real_unigram_tokenizer():
    check_extension(AutoTokenizer.from_pretrained("albert/albert-base-v2"))


def test_text_never_becomes_a_special_id(any_tok):
    tokenize = MLMTokenizer(any_tok)

    @given(st.lists(st.sampled_from([*any_tok.all_special_tokens, " ", "a", "\n"]) | st.text(max_size=3)).map("".join))
    def check(text):
        assert not set(tokenize(text).tolist()) & (set(any_tok.all_special_ids) - {any_tok.unk_token_id})

    check()


def test_a_tokenizer_written_in_python(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join("<cls> <pad> <eos> <unk> A C G <mask>".split()))
    tok = EsmTokenizer(str(tmp_path / "vocab.txt"))
    assert AddSpecialTokens(tok)(MLMTokenizer(tok)("A C G")).tolist() == tok("A C G")["input_ids"]
    assert tok.mask_token_id not in MLMTokenizer(tok)("A <mask>")


@pytest.mark.parametrize("kind", ["bpe", "wordpiece", "unigram"])
def test_marks_and_accents_survive_training_saving_and_loading(kind):
    texts = ["किताब में ज़रूर लिखा है", "اللُّغَةُ العَرَبِيَّةُ جميلة", "Ação é coração"]
    train_tokenizer(texts * 5, 400, kind=kind).save_pretrained("tok")
    tok = AutoTokenizer.from_pretrained("tok")
    assert [tok.decode(ids, skip_special_tokens=True) for ids in tok(texts)["input_ids"]] == texts


def test_extension_finds_the_worst_split_words(any_tok):
    extended = extend_tokenizer(
        any_tok, ["the thrombocytopenia is rare"] * 10 + ["the hepatosplenomegaly"], new_words=1
    )
    assert len(extended) == len(any_tok) + 1
    assert len(extended.tokenize("the thrombocytopenia")) == len(any_tok.tokenize("the")) + 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_model_grows_with_the_tokenizer(tok, family):
    base = tiny_learner(tok, family)
    for p in base.hf_model.parameters():
        p.data.normal_(0, 0.1)
    extend_tokenizer(str(base.save_pretrained("base")), ["aspirin"]).save_pretrained("extended")
    learn = mlm_learner(tiny_dls("extended", ["take the aspirin", *TEXTS[:20]]))

    pieces, x = tok.encode("aspirin", add_special_tokens=False), torch.tensor([[2, 9, 3]])
    embeddings, logits = learn.hf_model.get_input_embeddings().weight, learn.hf_model.eval()(x).logits
    assert torch.allclose(embeddings[len(tok)], embeddings[pieces].mean(0))
    assert torch.allclose(logits[..., -1], logits[..., pieces].mean(-1), atol=1e-6)
    assert torch.allclose(logits[..., :-1], base.hf_model.eval()(x).logits, atol=1e-6)

    learn.fit(1, 1e-2)
    reloaded = AutoModelForMaskedLM.from_pretrained(learn.save_pretrained("grown"))
    assert torch.allclose(reloaded(x).logits, learn.hf_model.eval()(x).logits, atol=1e-6)
    trained = reloaded.get_input_embeddings().weight
    assert torch.equal(mlm_learner(tiny_dls("grown")).hf_model.get_input_embeddings().weight, trained)


def test_unusable_tokenizers_are_named(tok):
    with pytest.raises(FasthugsError, match="no mask token"):
        MLMTokenizer(BertTokenizer(tok.get_vocab(), mask_token=None))
    tiny_config().save_pretrained("only-config")
    with pytest.raises(FasthugsError, match="no vocabulary|No tokenizer"):
        MLMTokenizer("only-config")
    with pytest.raises(FasthugsError, match="empty"):
        train_tokenizer([], 500)
