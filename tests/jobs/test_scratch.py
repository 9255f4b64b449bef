"The presets and the recipe for training from random weights."

import json
import re
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from helpers import (
    FAMILIES,
    TEXTS,
    At,
    Watch,
    as_of_first_release,
    same_weights,
    tiny_config,
    tiny_dls,
    tiny_learner,
    weights,
)
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForMaskedLM, pipeline

from fasthugs.cli.main import main
from fasthugs.jobs.mlm import choosing
from fasthugs.lm import FasthugsError, FasthugsWarning, mlm_learner, prepare, train_tokenizer
from fasthugs.model.presets import PRESETS
from fasthugs.train.optimizer import AdamW, Muon
from tests.runs.test_run_control import Poison


def fresh(tok, **options):
    return mlm_learner(tiny_dls(tok, **options), tiny_config("modernbert"))


def test_one_command_trains_a_tokenizer_and_a_preset_and_carries_on(corpus, capsys):
    command = ["pretrain", corpus, "--model", "tiny", "--scratch", "--out", "tiny", "--device", "cpu"]
    assert main([*command, "--steps", "2"]) == 0
    trained = Path("tiny/tokenizer/tokenizer.json").stat().st_mtime_ns
    assert main([*command, "--steps", "3"]) == 0 and "Extending" in capsys.readouterr().out
    assert Path("tiny/tokenizer/tokenizer.json").stat().st_mtime_ns == trained

    fill = pipeline("fill-mask", model="tiny/model")
    assert type(fill.model).__name__ == "ModernBertForMaskedLM" and fill.model.config.vocab_size == len(fill.tokenizer)
    config = yaml.safe_load(Path("tiny/config.yml").read_text())
    assert (config["model"], config["optimizer"], config["max_seq_len"]) == ("tiny", "muon", 128)
    assert main(["pretrain", "--config", "tiny/config.yml", "--out", "again", "--steps", "1"]) == 0
    assert main([*command, "--vocab-size", "300"]) == 1 and "another vocab_size" in capsys.readouterr().err


def test_a_config_file_gets_a_tokenizer_too(corpus):
    tiny_config().to_json_file("bert.json")
    command = ["pretrain", corpus, "--model", "bert.json", "--steps", "1", "--out", "run", "--vocab-size", "300"]
    assert main(command) == 1 and main([*command, "--scratch"]) == 0
    assert AutoConfig.from_pretrained("run/model").vocab_size == 300


def test_a_kept_tokenizer_is_never_replaced_or_mistaken(tok):
    first = train_tokenizer(iter(TEXTS), 300, keep_in="kept")
    assert train_tokenizer(TEXTS, 300, keep_in="kept").get_vocab() == first.get_vocab()
    with pytest.raises(FasthugsError, match="another text"):
        train_tokenizer(TEXTS[1:], 300, keep_in="kept")
    Path("kept/trained-with.json").unlink()
    with pytest.raises(FasthugsError, match="holds another tokenizer"):
        train_tokenizer(TEXTS, 300, keep_in="kept")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_starts_at_the_unigram_loss_and_learns_with_muon(tok, family):
    learn = mlm_learner(dls := tiny_dls(tok), tiny_config(family))
    counts = torch.from_numpy(dls.train.token_counts() + 1.0)
    unigram = -(counts / counts.sum()).log()[learn.get_preds().answer].mean().item()
    assert learn.validate()[0] == pytest.approx(unigram, abs=0.05) and learn.opt_func is Muon
    before = weights(learn)
    learn.fit(1)
    moved = [name for name, weight in weights(learn).items() if weight.ndim == 2 and not weight.equal(before[name])]
    assert sum("layer" in name for name in moved) >= 4


def test_given_weights_are_left_alone(tok, checkpoint):
    built = AutoModelForMaskedLM.from_config(tiny_config(vocab_size=len(tok)))
    assert not mlm_learner(tiny_dls(tok), built).hf_model.cls.predictions.bias.any()
    assert mlm_learner(tiny_dls(checkpoint)).opt_func is AdamW


def test_training_masks_more_and_validation_keeps_its_own(tok):
    learn, watch = fresh(tok, join=True), Watch()
    targets = learn.get_preds().answer
    learn.pretrain("run", steps=20, cbs=watch)
    rates = [((torch.tensor(y) != -100).sum() / (torch.tensor(x) != 0).sum() * 48 / 46).item() for x, y in watch.seen]
    assert rates == pytest.approx([0.3] * 20, abs=0.02) and learn.dls.train.mask_rate is None
    assert not any(tok.cls_token_id in row or tok.sep_token_id in row for _, y in watch.seen for row in y)
    assert learn.get_preds().answer.equal(targets)


def test_the_recipe_resumes_bit_for_bit_whatever_the_workers(tok):
    (calm := fresh(tok)).pretrain("calm", steps=20)
    for stop, workers in ((3, 1), (15, 0), (99, 0)):
        learn = fresh(tok, num_workers=workers)
        learn.pretrain("run", steps=20, cbs=At(stop, lambda _: signal.raise_signal(signal.SIGINT)))
    assert same_weights(weights(learn), weights(calm))
    for change in ({"optimizer": "adamw"}, {"train_mlm_probability": 0.15}):
        with pytest.raises(FasthugsError, match=next(iter(change))):
            fresh(tok).pretrain("run", steps=30, **change)
    assert json.loads(Path("run/model/config.json").read_text())["model_type"] == "modernbert"


def test_muon_skips_a_step_that_is_not_finite_and_leaves_frozen_layers(tok):
    learn, seen = tiny_learner(tok, learner={"opt_func": Muon}), []
    learn.freeze_to(2)
    cbs = [Poison({2}), *(At(step, lambda learn: seen.append(weights(learn))) for step in (1, 2, 3))]
    with pytest.warns(FasthugsWarning, match="Step 2 was skipped"):
        learn.pretrain("run", steps=3, cbs=cbs)
    assert same_weights(seen[0], seen[1]) and all(weight.isfinite().all() for weight in seen[2].values())
    moved = {name for name in seen[0] if not seen[0][name].equal(seen[2][name])}
    assert any("layer.1" in name for name in moved) and not any("layer.0" in name for name in moved)


def test_a_preset_starts_with_tokens_of_one_use_close_together(tok):
    nouns, verbs = ["list", "class", "name"], ["is", "has"]
    texts = [f"the {noun} {verb} a value {n}" for noun in nouns for verb in verbs for n in range(9)]

    def closeness(**recipe):
        embeddings = (
            mlm_learner(tiny_dls(tok, texts, valid_pct=0), "tiny", **recipe).hf_model.get_input_embeddings().weight
        )
        vectors = torch.nn.functional.normalize(embeddings[tok.convert_tokens_to_ids([*nouns, *verbs])])
        return (vectors @ vectors.T)[0]

    assert closeness()[1:3].min() > 0.3 > 0.1 > closeness()[3:].max() and closeness().equal(closeness())
    assert closeness(recipe=1)[1:3].max() < 0.3


@pytest.mark.parametrize("texts", [["a"], ["a a a a a"], ["a b c", "☃ ☃"]])
def test_next_to_no_text_gives_finite_embeddings(tok, texts):
    embeddings = mlm_learner(tiny_dls(tok, texts, valid_pct=0), "tiny").hf_model.get_input_embeddings().weight
    assert embeddings.isfinite().all() and embeddings.norm(dim=1).min() > 0


def test_a_presets_run_and_its_config_keep_the_recipe_that_they_began_with(corpus, tok, monkeypatch):
    monkeypatch.setitem(PRESETS, "mini", replace(PRESETS["mini"], layers=2))  # whose rate differs between the recipes
    tok.save_pretrained("words")

    def trained(run):
        return load_file(f"{run}/model/model.safetensors"), yaml.safe_load(Path(run, "config.yml").read_text())

    command = ["pretrain", corpus, "--model", "mini", "--tokenizer", "words", "--max-tokens", "256", "--steps", "4"]
    command += ["--valid-pct", "0"]  # the same under either rule of the split
    assert (
        main([*command, "--out", "new"]) == main([*command, "--recipe", "1", "--save-every", "2", "--out", "old"]) == 0
    )
    (_, new), (calm, old) = trained("new"), trained("old")
    assert [(config["recipe"], config["schedule"]) for config in (new, old)] == [(2, "linear"), (1, "wsd")]
    assert (new["lr"], old["lr"]) == (5e-3, 2.5e-3)

    # As release 0.1.0 left it after two steps: nothing names a recipe.
    shutil.rmtree("old/model"), shutil.rmtree("old/checkpoints/step-00000004")
    Path("released.yml").write_text(
        Path("old/config.yml").read_text().replace("recipe: 1\n", "").replace("format: 2", "format: 1")
    )
    as_of_first_release("old/checkpoints/step-00000002")
    assert main([*command, "--out", "old"]) == main(["pretrain", "--config", "released.yml", "--out", "again"]) == 0
    for run in ("old", "again"):
        assert same_weights(trained(run)[0], calm) and trained(run)[1]["recipe"] == 1
    assert main([*command, "--recipe", "3", "--out", "never"]) == 1


@pytest.mark.parametrize(
    "sizes, settings, batches",
    [
        ({"max_tokens": 2048}, {}, 3),
        ({"max_tokens": 2048}, {"accumulate": 2}, 2),
        ({"max_tokens": 2048}, {"accumulate_tokens": 1}, 1),
        ({"max_tokens": 512}, {}, 1),
    ],
)
def test_a_wider_preset_takes_larger_steps_unless_they_are_sized(tok, monkeypatch, sizes, settings, batches):
    monkeypatch.setitem(PRESETS, "mini", replace(PRESETS["mini"], layers=1, width=64))
    learn, watch = mlm_learner(tiny_dls(tok, join=True, valid_pct=0, max_seq_len=32, **sizes), "mini"), Watch()
    learn.pretrain("run", steps=1, cbs=watch, **settings)
    assert len(watch.seen) == batches


def test_the_choice_counts_a_presets_parameters_rightly():
    for name, preset in PRESETS.items():
        (config := preset.config()).update({"vocab_size": preset.vocab_size, "pad_token_id": 0})
        with torch.device("meta"):
            built = AutoModelForMaskedLM.from_config(config).num_parameters()
        assert choosing._parameters(name) == pytest.approx(built, rel=0.02)


def test_a_preset_that_runs_out_of_memory_is_not_chosen():
    def pace_of(name):
        if name == "small":
            raise torch.OutOfMemoryError
        return choosing.Pace(1e-7, 1e-3, 16384, 1e10)

    choice = choosing.chosen_by(pace_of, 3600)
    assert choice.model == "mini" and "small does not fit" in choice.reason


def test_auto_chooses_says_why_and_resumes_with_its_choice(corpus, monkeypatch, capsys):
    timed = []

    def imagined(name, dls, scale):
        timed.append(name)
        return choosing.Pace(1e-4, 0.01, 2000, 60_000)

    monkeypatch.setattr(choosing, "_timed", imagined)
    command = ["pretrain", corpus, "--model", "auto", "--scratch", "--out", "run", "--max-tokens", "256"]
    assert main(command) == 1 and "give --time-limit" in capsys.readouterr().err and not Path("run").exists()
    assert main([*command, "--time-limit", "2"]) == 0 and "too little time" in capsys.readouterr().out
    config = yaml.safe_load(Path("run/config.yml").read_text())
    assert (config["model"], config["max_tokens"], timed) == ("tiny", 256, ["tiny"])
    assert AutoConfig.from_pretrained("run/model").vocab_size == 1024

    assert main([*command, "--time-limit", "3"]) == 0 and timed == ["tiny"]
    Path("run/choice.json").write_text("[]")
    assert main([*command, "--time-limit", "3"]) == 1 and "holds no choice" in capsys.readouterr().err


def test_the_choice_measures_a_token_store_and_warns_of_repeats(tok):
    store = prepare(TEXTS[:20], tok, out="store")
    with pytest.warns(FasthugsWarning, match="would be repeated about"):
        choice = choosing.choose_preset("store", "10h", tok, "cpu")
    assert choice.model == "tiny" and "too little text" in choice.reason
    assert int(re.search(r"has about ([\d,]+);", choice.reason)[1].replace(",", "")) == pytest.approx(
        len(store.tokens), rel=0.1
    )
