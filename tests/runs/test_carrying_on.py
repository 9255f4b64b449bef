from pathlib import Path

import pytest
import yaml
from helpers import LABELLED, tiny_dls

from fasthugs.cli.main import main
from fasthugs.lm import ClassifierDataLoaders, classifier_learner, load_pretrained, mlm_learner
from fasthugs.train.optimizer import AdamW, Muon

RECIPE = ("optimizer", "lr", "wd", "schedule", "warmup", "train_mlm_probability")


def settings(run, names=RECIPE):
    config = yaml.safe_load(Path(run, "config.yml").read_text())
    return {name: config.get(name) for name in names}


@pytest.fixture(scope="module")
def first(tok, corpus, tmp_path_factory):
    tok.save_pretrained(words := str(tmp_path_factory.mktemp("tokenizer")))
    run = str(tmp_path_factory.mktemp("first"))
    assert main(["pretrain", corpus, "--model", "tiny", "--tokenizer", words, "--steps", "2", "--out", run]) == 0
    return run


@pytest.mark.parametrize("part", ["model", "checkpoints/step-00000002"])
def test_the_next_command_carries_on_and_says_so(first, corpus, part, capsys):
    assert main(["pretrain", corpus, "--model", f"{first}/{part}", "--steps", "1", "--out", "next"]) == 0
    names = (*RECIPE, "max_seq_len", "max_tokens")
    assert settings("next", names) == settings(first, names) and settings("next")["optimizer"] == "muon"
    assert "Using the settings that this model was trained with: optimizer muon, lr 0.005" in capsys.readouterr().out


def test_what_the_user_gives_comes_first(first, corpus):
    flags = ["--lr", "1e-4", "--bs", "4", "--mlm-probability", "0.15", "--steps", "1", "--out", "next"]
    assert main(["pretrain", corpus, "--model", first, *flags]) == 0
    assert settings("next") == settings(first) | {"lr": 1e-4, "train_mlm_probability": None}
    assert settings("next", ("bs", "max_tokens", "max_seq_len")) == {"bs": 4, "max_tokens": None, "max_seq_len": 128}
    mlm_learner(tiny_dls(first), opt_func=AdamW, wd=0.1).pretrain("python", steps=1)
    assert settings("python") == settings(first) | {"optimizer": "adamw", "wd": 0.1}


def test_it_lasts_through_loading_and_saving(first):
    learn = mlm_learner(tiny_dls(load_pretrained(first).save_pretrained("copy")))
    assert (learn.opt_func, learn.lr) == (Muon, 5e-3)


def test_other_jobs_and_adapters_have_their_own_defaults(first):
    classifier = classifier_learner(ClassifierDataLoaders.from_df(LABELLED, first, device="cpu"))
    assert (classifier.opt_func, classifier.lr) == (AdamW, 5e-4)
    mlm_learner(tiny_dls(first), lora=2).pretrain("lora", steps=1)
    assert (settings("lora")["optimizer"], settings("lora")["schedule"]) == ("adamw", "linear")
    assert mlm_learner(tiny_dls("lora")).lr == 5e-3
