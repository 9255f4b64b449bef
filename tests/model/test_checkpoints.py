import copy
import json
import signal
from pathlib import Path

import pytest
import torch
from helpers import LABELLED, TEXTS, At, as_of_first_release, same_weights, tiny_config, tiny_dls, tiny_learner, weights
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertForPreTraining,
    BertTokenizer,
)

from fasthugs.cli.main import main
from fasthugs.folders import claim
from fasthugs.lm import (
    ClassifierDataLoaders,
    FasthugsError,
    FasthugsWarning,
    classifier_learner,
    extend_tokenizer,
    load_pretrained,
    mlm_learner,
    train_ensemble,
)
from fasthugs.train.optimizer import AdamW, Muon
from tests.model.test_families import check_against_stock

FEW = TEXTS[:20]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
SEQ2SEQ = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
ARCHITECTURES = {
    "bart": SIZES | SEQ2SEQ,
    "ibert": SIZES,
    "xlm": SIZES,
    "esm": SIZES | {"position_embedding_type": "rotary", "token_dropout": True},
    "neomme": SIZES | {"num_key_value_heads": 2, "head_dim": 16},
    "mobilebert": SIZES | {"embedding_size": 8, "intra_bottleneck_size": 8, "trigram_input": False},
    "modernvbert": {"text_config": SIZES, "vision_config": SIZES | {"image_size": 64, "patch_size": 16}},
}


def config_of(kind, **settings):
    return CONFIG_MAPPING[kind](**copy.deepcopy(settings or ARCHITECTURES[kind]))


def saved(tok, config, folder="base"):
    "A checkpoint as transformers writes it."
    config.vocab_size = len(tok)
    AutoModelForMaskedLM.from_config(config).save_pretrained(folder), tok.save_pretrained(folder)
    return folder


def renumbered(pieces):
    return BertTokenizer({piece: index for index, piece in enumerate(pieces)}, do_lower_case=False)


def in_order(tok):
    return tok.convert_ids_to_tokens(list(range(len(tok))))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_other_architectures_train_grow_and_reload(tok, kind):
    base = mlm_learner(tiny_dls(tok, FEW), config_of(kind)).save_pretrained("base")
    learn = mlm_learner(tiny_dls(extend_tokenizer(base, ["aspirin"]), [f"aspirin {text}" for text in FEW]))
    assert learn.pretrain("run", steps=2).finished
    x = torch.tensor([[2, len(tok), 4, 50, 3]])
    stock = AutoModelForMaskedLM.from_pretrained("run/model")(x, attention_mask=torch.ones_like(x)).logits
    assert stock.shape[-1] == len(tok) + 1
    torch.testing.assert_close(learn.model.eval()(x), stock)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("perceiver", {"d_latents": 16, "d_model": 16, "num_self_attends_per_block": 1}, "full length"),
        ("reformer", {"hidden_size": 16, "attn_layers": ["local"], "axial_pos_embds": False}, "chunks"),
        ("xmod", SIZES, "default_language"),
    ],
)
def test_what_cannot_train_is_refused(tok, kind, settings, message):
    config = config_of(kind, **settings)
    for model in (config, saved(tok, config), AutoModelForMaskedLM.from_pretrained("base")):
        with pytest.raises(FasthugsError, match=message):
            mlm_learner(tiny_dls(tok, FEW), model)


@pytest.mark.parametrize("kind", ["fnet", "convbert", "nystromformer"])
def test_a_model_that_sees_padding_is_announced(tok, kind):
    with pytest.warns(FasthugsWarning, match="sees the padding"):
        model = mlm_learner(tiny_dls(tok, FEW), config_of(kind, **SIZES)).model.eval()
    x = torch.tensor([[2, 50, 4, 3, 0, 0, 0]])
    assert not torch.equal(model(x)[:, :4], model(x[:, :4]))


def test_every_special_id_follows_the_tokenizer(tok):
    pieces = in_order(tok)
    moved = renumbered([*pieces[5:15], *pieces[:5], *pieces[15:]])  # pad, unk, cls, sep and mask are 10 to 14
    expected = {
        "bart": {"pad_token_id": 10, "bos_token_id": 12, "decoder_start_token_id": 13, "forced_eos_token_id": 13},
        "xlm": {"pad_index": 10, "unk_index": 11, "bos_index": 12, "eos_index": 13, "mask_index": 14, "lang_id": 0},
        "esm": {"pad_token_id": 10, "mask_token_id": 14},
        "modernvbert": {"pad_token_id": 10, "cls_token_id": 12, "sep_token_id": 13, "vocab_size": len(tok)},
    }
    for kind, ids in expected.items():
        config = mlm_learner(tiny_dls(moved, FEW), config_of(kind)).hf_model.config.get_text_config()
        assert {name: getattr(config, name) for name in ids} == ids


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_checkpoint_with_two_pad_ids_trains_as_in_transformers(tok, family):
    base = saved(tok, tiny_config(family, dropout=0.0, pad_token_id=tok.cls_token_id))
    check_against_stock(mlm_learner(tiny_dls(base, FEW)))


def test_only_loaded_weights_are_pretrained(checkpoint):
    dls, loaded = tiny_dls(checkpoint, FEW), AutoModelForMaskedLM.from_pretrained(checkpoint)
    new, filled = (AutoModelForMaskedLM.from_config(AutoConfig.from_pretrained(checkpoint)) for _ in range(2))
    learn = mlm_learner(dls, new)
    assert learn.opt_func is Muon and "from random weights" in (learn.save_pretrained("out") / "README.md").read_text()
    learn.fit(1)
    assert mlm_learner(dls, new).opt_func is Muon
    filled.load_state_dict(new.state_dict())
    assert all(mlm_learner(dls, model).opt_func is AdamW for model in (loaded, copy.deepcopy(loaded), filled))


def test_a_run_that_took_a_new_model_for_pretrained_goes_on_so(checkpoint):
    def new_learner():
        return mlm_learner(everything(), AutoModelForMaskedLM.from_config(config))

    def stop_at(step):
        return At(step, lambda learn: signal.raise_signal(signal.SIGINT))

    def everything():
        return tiny_dls(checkpoint, FEW, valid_pct=0)  # under either rule of the split

    config, calm = AutoConfig.from_pretrained(checkpoint), mlm_learner(everything())
    calm.pretrain("calm", steps=6)
    mlm_learner(everything()).pretrain("run", steps=6, cbs=stop_at(2))
    as_of_first_release("run/checkpoints/step-00000002")
    assert not new_learner().pretrain("run", steps=6, cbs=stop_at(4)).finished
    assert (learn := new_learner()).pretrain("run", steps=6).finished and same_weights(weights(learn), weights(calm))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_built_model_trains_in_full_precision(checkpoint, dtype):
    learn = mlm_learner(tiny_dls(checkpoint, FEW), AutoModelForMaskedLM.from_pretrained(checkpoint, dtype=dtype))
    assert {p.dtype for p in learn.hf_model.parameters()} == {torch.float32}
    assert learn.hf_model.get_output_embeddings().weight is learn.hf_model.get_input_embeddings().weight


def test_a_retrained_tokenizer_does_not_fit_the_old_weights(checkpoint):
    retrained = AutoTokenizer.from_pretrained(checkpoint).train_new_from_iterator(FEW, 200)
    dls, resized = tiny_dls(retrained, FEW), AutoModelForMaskedLM.from_pretrained(checkpoint)
    resized.resize_token_embeddings(len(retrained))
    for model in (None, checkpoint, AutoModelForMaskedLM.from_pretrained(checkpoint), resized):
        with pytest.raises(FasthugsError, match="does not fit"):
            mlm_learner(dls, model)
    assert mlm_learner(dls, pretrained=False).hf_model.config.vocab_size == len(retrained)


def test_a_trimmed_pair_fits_if_it_was_trimmed_alike(tok, checkpoint):
    def trimmed(rows):
        model = AutoModelForMaskedLM.from_pretrained(checkpoint)
        table = model.get_input_embeddings().weight.data[rows]
        model.resize_token_embeddings(len(rows)).weight.data.copy_(table)
        return model

    kept, pieces = [*range(5), *range(5, len(tok) - 1, 2)], in_order(tok)
    dls = tiny_dls(renumbered(pieces[index] for index in kept), FEW)
    out = mlm_learner(dls, trimmed(kept)).save_pretrained("out")
    assert load_pretrained(out).hf_model.config.vocab_size == len(kept)
    assert mlm_learner(tiny_dls(renumbered(pieces[:300]), FEW), trimmed(range(300))).model.origin.pretrained
    with pytest.raises(FasthugsError, match="does not fit"):
        mlm_learner(dls, trimmed([index + (index > 4) for index in kept]))


def test_unused_weights_are_named_unless_they_are_routine(tok):
    BertForPreTraining(tiny_config(vocab_size=len(tok))).save_pretrained("base"), tok.save_pretrained("base")
    makers = [
        lambda: mlm_learner(tiny_dls("base", FEW)),
        lambda: classifier_learner(ClassifierDataLoaders.from_df(LABELLED, "base")),
    ]
    for make in makers:
        make()  # any warning is an error
    AutoConfig.from_pretrained("base", num_hidden_layers=1).save_pretrained("base")
    for make in makers:
        with pytest.warns(FasthugsWarning, match=r"does not use.*bert.encoder.layer.1\."):
            make()


@pytest.mark.parametrize("kind", ["deberta", "deberta-v2"])
def test_deberta_gets_the_head_that_is_stored(tok, kind):
    file = Path(saved(tok, config_of(kind, **SIZES, legacy=False))) / "config.json"
    stored = AutoModelForMaskedLM.from_pretrained("base").state_dict()
    file.write_text(json.dumps({key: value for key, value in json.loads(file.read_text()).items() if key != "legacy"}))
    assert same_weights(weights(load_pretrained("base")), stored)


@pytest.mark.parametrize("kind", ["modernbert", "esm"])
def test_a_rotary_model_takes_longer_rows_when_asked(tok, kind):
    config, texts = (
        config_of(kind, **ARCHITECTURES.get(kind, SIZES), max_position_embeddings=32),
        [f"{word} " * 200 for word in ("the", "a")],
    )
    base = mlm_learner(tiny_dls(tok, texts, max_seq_len=None), config).save_pretrained("base")
    assert mlm_learner(tiny_dls(base, texts, max_seq_len=None)).dls.one_batch()[0].shape[1] <= 32
    learn = mlm_learner(tiny_dls(base, texts, max_seq_len=102))
    learn.fit(1)
    assert learn.dls.one_batch()[0].shape[1] == 102
    assert AutoTokenizer.from_pretrained(learn.save_pretrained("out")).model_max_length == 102
    text = "the " * 99 + "[MASK]"
    torch.testing.assert_close(load_pretrained("out").predict(text)[2], learn.predict(text)[2])
    with pytest.raises(FasthugsError, match="at most 66"):
        mlm_learner(learn.dls, tiny_config())


def test_a_runs_folder_stands_for_its_model(tok):
    learn = tiny_learner(tok, texts=FEW)
    learn.pretrain("run", steps=1)
    loaded = [load_pretrained("run"), mlm_learner(tiny_dls("run", FEW)), mlm_learner(learn.dls, Path("run"))]
    assert all(same_weights(weights(each), weights(learn)) for each in loaded)
    assert main(["fill", "run", "a [MASK]"]) == 0
    train_ensemble(lambda dls: mlm_learner(dls, "run"), learn.dls, "runs", members=2, steps=1)
    assert len(load_pretrained("runs").model.members) == 2
    with pytest.raises(FasthugsError, match="no model/ yet"):
        load_pretrained(claim("stopped", "run"))


def test_a_tokenizer_may_be_a_lone_sentencepiece_file():
    tiny_config("deberta-v2").save_pretrained("base")
    with open("base/spm.model", "wb") as file:
        specials = {"pad_id": 0, "pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_id": 3}
        SentencePieceTrainer.train(
            sentence_iterator=iter(FEW), model_writer=file, vocab_size=150, unk_piece="[UNK]", **specials
        )
    learn = mlm_learner(tiny_dls("base", FEW), pretrained=False)
    exported = AutoTokenizer.from_pretrained(learn.save_pretrained("out"))
    expected = SentencePieceProcessor("base/spm.model").encode("the name")
    assert exported.encode("the name", add_special_tokens=False) == expected
    Path("base/spm.model").write_bytes(b"damaged")
    with pytest.raises(FasthugsError, match="sentencepiece cannot read"):
        load_pretrained("base")
