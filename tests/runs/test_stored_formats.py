"What earlier releases stored must keep opening. The files in `stored/` are never regenerated."

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, logged
from safetensors.torch import load_file
from transformers import AutoTokenizer

from fasthugs.cli.main import main
from fasthugs.hub import last_export
from fasthugs.lm import (
    ClassifierDataLoaders,
    FasthugsWarning,
    MLMDataLoaders,
    choose_preset,
    load_learner,
    load_pretrained,
)
from fasthugs.text.storage.store import TokenStore

STORED = ROOT / "tests/stored"


@pytest.fixture(autouse=True)
def copies(in_scratch_folder):
    for name in ("format-1", "release-0.1.0"):
        shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    shutil.copytree(STORED / "release-0.2.0", "second")
    for name in ("texts.txt", "labelled.csv", "bert"):
        Path("second", name).symlink_to(Path(name).absolute())


def expected(name):
    return json.loads(Path("expected.json").read_text())[name]


def test_a_token_store_opens():
    store, tok = TokenStore("store"), AutoTokenizer.from_pretrained("model")
    assert len(store) == 40 and tok.decode(store.tokens[: store.offsets[1]]) == "the cat sees a dog"


def test_a_run_resumes_from_its_config_and_ends_as_it_would_have():
    assert main(["pretrain", "--config", "run/config.yml", "--out", "run", "--device", "cpu"]) == 0
    assert [record["step"] for record in logged("run")] == list(range(9))
    torch.testing.assert_close(
        load_file("run/model/model.safetensors"), load_file("expected.safetensors"), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("by", ["command", "config"])
@pytest.mark.parametrize(
    "path", "adapting scratch classifier second/tagger second/lora second/taught second/pooled".split()
)
def test_a_stopped_run_of_each_kind_resumes_to_its_recorded_losses(path, by, capsys, monkeypatch):
    monkeypatch.chdir(Path(path).parent)
    kind = Path(path).name
    command = expected(kind)["command"].split()
    assert main([*(command if by == "command" else [command[0], "--config", f"{kind}/config.yml"]), "--out", kind]) == 0
    assert "from step 4" in capsys.readouterr().out
    assert [record["loss"] for record in logged(kind)[1:]] == pytest.approx(expected(kind)["losses"], abs=1e-4)
    assert logged(kind)[-1]["valid_loss"] == pytest.approx(expected(kind)["valid_loss"], abs=1e-4)
    if step := expected(kind).get("weights_step"):
        assert last_export(Path(kind))["weights_step"] == step
    assert main([*command, "--out", kind]) == 0 and "already finished" in capsys.readouterr().out


def exported(name):
    with pytest.warns(UserWarning, match="pickle"):
        return load_learner(name)


@pytest.mark.parametrize("folder, steps", [(".", 12), ("second", 24)])  # the first accumulates
def test_an_exported_masked_model_answers_as_it_did_and_trains_on(folder, steps, monkeypatch):
    monkeypatch.chdir(folder)
    learn, was = exported("masked.pkl"), expected("masked.pkl")
    assert learn.fill_mask("the [MASK] sees a dog")["score"].tolist() == pytest.approx(was["scores"], abs=1e-5)
    assert list(learn.test("texts.txt")) == pytest.approx(was["test"], abs=1e-4)
    learn.dls = MLMDataLoaders.from_files("texts.txt", "bert", bs=8, device="cpu")
    learn.fit(3, 1e-2)
    assert learn.state.step == steps and learn.test("texts.txt", allow_overlap=True)[0] < was["test"][0]


@pytest.mark.parametrize(
    "folder, name, load",
    [(".", "classifier.pkl", exported), ("second", "classifier.pkl", exported), (".", "ensemble", load_pretrained)],
)
def test_a_stored_classifier_answers_as_it_did(folder, name, load, monkeypatch):
    monkeypatch.chdir(folder)
    learn, was = load(name), expected(name)
    scores = learn.predict(["the cat sees a dog", "the hen likes a hen"])["p_cat"]
    assert scores.tolist() == pytest.approx(was["scores"], abs=1e-5)
    assert list(learn.test("labelled.csv")) == pytest.approx(was["test"], abs=1e-4)


def test_an_exported_classifier_takes_a_whole_run():
    learn = exported("classifier.pkl")
    learn.dls = ClassifierDataLoaders.from_files("labelled.csv", "bert", bs=8, device="cpu")
    assert learn.fit_run("more", steps=2).finished and load_pretrained("more/model").model.labels == learn.model.labels


def test_an_exported_tagger_answers_as_it_did(monkeypatch):
    monkeypatch.chdir("second")
    learn, was = exported("tagger.pkl"), expected("tagger.pkl")
    found = learn.predict("the cat sees a dog")
    assert found["text"].tolist() == was["entities"] and found["score"].tolist() == pytest.approx(
        was["scores"], abs=1e-5
    )
    assert list(learn.test("tagged.conll")) == pytest.approx(was["test"], abs=1e-4)


def test_a_store_without_keys_is_split_as_its_text_is_and_stays_as_it_was():
    before = sorted(Path("second/prepared").iterdir())
    old, new = (MLMDataLoaders.from_files(data, "bert", valid_pct=0.3) for data in ("second/prepared", "texts.txt"))
    assert old.valid_ds.parts[0][1].tolist() == new.valid_ds.parts[0][1].tolist() != []
    with pytest.warns(FasthugsWarning, match="out of training"):
        MLMDataLoaders.from_files(
            "second/prepared", "bert", valid=[Path("texts.txt").read_text().upper().split("\n")[0]]
        )
    assert sorted(Path("second/prepared").iterdir()) == before


def test_a_checkpoint_of_adapters_is_a_model(monkeypatch):
    monkeypatch.chdir("second")
    loss = load_pretrained("lora", max_seq_len=16, seed=7).test("texts.txt")[0]
    assert loss < load_pretrained("bert", max_seq_len=16, seed=7).test("texts.txt")[0]


@pytest.mark.filterwarnings("ignore:In that time the corpus")
def test_a_choice_of_a_preset_is_read_and_not_made_again():
    stored = json.loads(Path("second/choice.json").read_text())["choice"]
    assert vars(choose_preset("missing.txt", "9h", keep_in="second/choice.json")) == stored
