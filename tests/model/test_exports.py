import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    FAMILIES,
    LABELLED,
    ROOT,
    TEXTS,
    same_weights,
    tiny_classifier,
    tiny_config,
    tiny_dls,
    tiny_learner,
    weights,
)
from older_transformers import outcome
from tokenizers import Tokenizer, pre_tokenizers
from transformers import (
    AutoModelForMaskedLM,
    AutoTokenizer,
    BertTokenizer,
    BertweetTokenizer,
    LukeConfig,
    PreTrainedTokenizerFast,
    RobertaTokenizer,
)

from fasthugs.lm import (
    ClassifierDataLoaders,
    FasthugsError,
    FasthugsWarning,
    classifier_learner,
    extend_tokenizer,
    load_pretrained,
    mlm_learner,
)
from fasthugs.model.export import mark_as_model, save_pretrained
from fasthugs.model.wrapper import Ensemble
from fasthugs.text.vocabulary.new_tokenizer import save_tokenizer
from tests.model.test_families import with_lively_weights

TRANSFORMERS_4 = ROOT / ".venv-transformers4"
SINGLES = [["The aspirin [E1] is the name of an expression in a class, " * 3, "a Naïve value"]]
PAIRS = [["the name of it", "a"], ["aspirin is the value", "of a class"]]


def learner(tok, model, **options):
    return mlm_learner(tiny_dls(tok, TEXTS[:20], **options), model)


def modernbert(**changes):
    return tiny_config("modernbert", **changes)


def with_markers(toks):
    tok = BertTokenizer(toks["wordpiece"].get_vocab(), do_lower_case=False)
    tok.add_special_tokens({"extra_special_tokens": ["[E1]"]})
    return tok


def roberta_tokenizer(toks):
    model = json.loads(toks["bpe"].backend_tokenizer.to_str())["model"]
    return RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])), add_prefix_space=True)


def with_leading_space(toks):
    backend = Tokenizer.from_str(toks["bpe"].backend_tokenizer.to_str())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return PreTrainedTokenizerFast(tokenizer_object=backend, **toks["bpe"].special_tokens_map)


def bertweet(folder):
    folder.mkdir(exist_ok=True)
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["the", "th@@", "of", *letters, *(f"{letter}@@" for letter in letters)]
    (folder / "vocab.txt").write_text("".join(f"{piece} 9\n" for piece in pieces))
    (folder / "bpe.codes").write_text("t h 9\nth e</w> 9\no f</w> 9\n")
    return BertweetTokenizer(str(folder / "vocab.txt"), str(folder / "bpe.codes"))


def preset_classifier(toks):
    return classifier_learner(ClassifierDataLoaders.from_df(LABELLED, toks["bpe"], device="cpu"), "tiny")


EXPORTS = {
    "preset": lambda toks: learner(toks["bpe"], "tiny"),
    "preset-classifier": preset_classifier,
    "preset-for-bert": lambda toks: learner(with_markers(toks), "tiny"),
    "thetas": lambda toks: learner(toks["unigram"], modernbert(global_rope_theta=50.0, local_rope_theta=7.0)),
    "every-second": lambda toks: learner(
        toks["bpe"], modernbert(layer_types=["full_attention", "sliding_attention", "full_attention"])
    ),
    "all-global": lambda toks: learner(toks["bpe"], modernbert(layer_types=["full_attention"] * 3)),
    "lengthened": lambda toks: learner(toks["bpe"], modernbert(max_position_embeddings=16), max_seq_len=80),
    "bert": lambda toks: learner(with_markers(toks), tiny_config()),
    "distilbert": lambda toks: learner(with_markers(toks), tiny_config("distilbert", max_position_embeddings=99)),
    "bert-pairs": lambda toks: tiny_classifier(toks["wordpiece"], "pairs"),
    "roberta": lambda toks: learner(roberta_tokenizer(toks), tiny_config("roberta", max_position_embeddings=1200)),
    "roberta-pairs": lambda toks: tiny_classifier(toks["bpe"], "pairs", "roberta"),
    "leading-space": lambda toks: learner(with_leading_space(toks), tiny_config()),
    "bertweet": lambda toks: learner(bertweet(Path("bertweet")), tiny_config("roberta", max_position_embeddings=200)),
    "deberta": lambda toks: learner(toks["unigram"], tiny_config("deberta-v2:new-head")),
    "luke": lambda toks: learner(
        toks["bpe"], LukeConfig(entity_vocab_size=4, **FAMILIES["bert"] | {"max_position_embeddings": 99})
    ),
    **{
        f"extended-{kind}": lambda toks, kind=kind: learner(extend_tokenizer(toks[kind], ["aspirin"]), "tiny")
        for kind in ("wordpiece", "bpe", "unigram")
    },
}


def inputs_of(name):
    return PAIRS if "pairs" in name else SINGLES


@pytest.fixture(scope="module")
def exports(tokenizers, tmp_path_factory):
    "The folder of all the exports, and the model that each was made from."
    root, models = tmp_path_factory.mktemp("exports"), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sources"))
        for name, make in EXPORTS.items():
            models[name] = with_lively_weights(make(tokenizers)).model.eval()
            save_pretrained(models[name], root / name)
    irregular = modernbert(layer_types=["sliding_attention", "full_attention", "full_attention"])
    with pytest.warns(FasthugsWarning, match="Only transformers 5"):
        learner(tokenizers["bpe"], irregular).save_pretrained(root / "irregular")
    (root / "inputs.json").write_text(json.dumps({name: inputs_of(name) for name in [*EXPORTS, "irregular"]}))
    return root, models


@pytest.fixture(scope="module")
def in_version_4(exports):
    if not TRANSFORMERS_4.exists():
        pytest.skip("installed by `make test-slow`")
    script, root = ROOT / "tests/older_transformers.py", exports[0]
    subprocess.run([sys.executable, script, root], env=os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)}, check=True)
    results = torch.load(root / "results.pt")
    assert results["version"].startswith("4.57")
    return results


def check_outcome(got, model, inputs):
    assert not isinstance(got, str), got
    tok, model.pairs = model.vocab.tok, len(inputs) == 2
    x = tok(*inputs, padding=True, return_tensors="pt")["input_ids"]
    assert torch.equal(got["input_ids"], x) and got["special"] == sorted(tok.all_special_ids)
    real = slice(None) if hasattr(model, "labels") else x != tok.pad_token_id
    torch.testing.assert_close(got["logits"][real], model(x)[real], atol=2e-4, rtol=1e-4)


@pytest.mark.xdist_group("exports")
@pytest.mark.parametrize("name", EXPORTS)
def test_transformers_5_computes_what_was_trained(exports, name):
    root, models = exports
    check_outcome(outcome(root / name, inputs_of(name)), models[name], inputs_of(name))


@pytest.mark.xdist_group("exports")
@pytest.mark.parametrize("name", EXPORTS)
@pytest.mark.slow
def test_transformers_4_computes_what_was_trained(exports, in_version_4, name):
    check_outcome(in_version_4[name], exports[1][name], inputs_of(name))


@pytest.mark.xdist_group("exports")
@pytest.mark.slow
def test_what_transformers_4_cannot_compute_fails_there(exports, in_version_4):
    assert "Error" in in_version_4["irregular"]
    assert AutoModelForMaskedLM.from_pretrained(exports[0] / "irregular").config.layer_types[0] == "sliding_attention"


def test_a_tokenizer_by_itself_has_a_class_that_version_4_knows(tok):
    save_tokenizer(tok, "out")
    assert json.loads(Path("out/tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"


def files_in(folder):
    return {
        file.relative_to(folder).as_posix(): file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()
    }


SENTENCE_FILES = {
    "modules.json": json.dumps([{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")]).encode(),
    "sentence_bert_config.json": b'{"max_seq_length": 32}',
    "1_Pooling/config.json": b'{"pooling_mode_cls_token": true}',
    "2_Dense/model.safetensors": bytes(range(256)),
}


@pytest.fixture
def embedder(tok):
    folder = tiny_learner(tok).save_pretrained("embedder")
    for name, content in SENTENCE_FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("built", [False, True])
def test_sentence_transformers_modules_are_kept(embedder, built):
    learn = learner(embedder, AutoModelForMaskedLM.from_pretrained(embedder) if built else None)
    assert SENTENCE_FILES.items() <= files_in(learn.save_pretrained(embedder)).items()
    embedder.rename("gone")
    assert SENTENCE_FILES.items() <= files_in(learn.save_pretrained("out")).items()


@pytest.mark.download
def test_sentence_transformers_modules_come_from_the_hub_too():
    with pytest.warns(FasthugsWarning, match="start at random"):
        out = load_pretrained("sentence-transformers/all-MiniLM-L6-v2").save_pretrained("out")
    assert json.loads((out / "1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]
    assert {"modules.json", "sentence_bert_config.json"} <= files_in(out).keys()


@pytest.mark.parametrize("earlier", ["modules", "shards", "python tokenizer", "unlisted"])
def test_nothing_of_an_earlier_export_stays(tok, embedder, earlier):
    first = learner(embedder, None) if earlier in ("modules", "shards") else learner(bertweet(Path("b")), tiny_config())
    out = first.save_pretrained("out")
    if earlier == "shards":
        first.hf_model.save_pretrained(out, max_shard_size="20KB")
        (out / "model.safetensors").unlink(missing_ok=True)
        mark_as_model(out, {"format": 1}, Path("nowhere"))  # as if we had written them
    if earlier == "unlisted":
        (out / "fasthugs-model.json").write_text('{"format": 1}')
    (out / "onnx").mkdir()
    own = dict.fromkeys(["notes.txt", "onnx/model.onnx"], b"mine")
    for name, content in own.items():
        (out / name).write_bytes(content)
    second = tiny_learner(tok)
    assert files_in(second.save_pretrained(out)) == files_in(second.save_pretrained("fresh")) | own
    assert not (out / "1_Pooling").exists()


def test_the_folder_that_is_returned_loads_though_it_was_named_from_home(tok, tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    assert tiny_learner(tok).save_pretrained("~/saved") == tmp_path / "saved"
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").get_vocab() == tok.get_vocab()


def test_a_smaller_ensemble_leaves_no_member_behind(tok):
    members = [tiny_learner(tok, seed=seed).model for seed in range(4)]
    out = save_pretrained(Ensemble(members), "out")
    own = dict.fromkeys(["member-1/notes.txt", "member-3/notes.txt"], b"mine")
    for name, content in own.items():
        (out / name).write_bytes(content)
    smaller = Ensemble(members[2:])
    assert files_in(save_pretrained(smaller, out)) == files_in(save_pretrained(smaller, "fresh")) | own
    assert not (out / "member-4").exists()
    with pytest.raises(FasthugsError, match="member-3 is not empty"):  # that folder is the user's now
        save_pretrained(Ensemble(members), out)


@pytest.mark.parametrize("size", [1, 2])
def test_a_failed_save_leaves_the_checkpoint_it_came_from(tok, monkeypatch, size):
    members = [tiny_learner(tok, seed=seed).model for seed in range(size)]
    out = save_pretrained(Ensemble(members) if size > 1 else members[0], "out")
    before, learn, cards = files_in(out), with_lively_weights(load_pretrained(out)), ["card"] * (size - 1)

    def card_until_full(*args):
        if not cards:
            raise OSError("No space left on device")
        return cards.pop()

    with monkeypatch.context() as patch, pytest.raises(FasthugsError, match="No space"):
        patch.setattr("fasthugs.model.export.model_card", card_until_full)
        learn.save_pretrained(out)
    assert files_in(out) == before
    assert same_weights(weights(load_pretrained(learn.save_pretrained(out))), weights(learn))


def test_bertweet_keeps_its_merges():
    out = learner(bertweet(Path("b")), tiny_config("roberta")).save_pretrained("out")
    assert AutoTokenizer.from_pretrained(out).tokenize("the of tha") == ["the", "of", "th@@", "a"]
