import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import FAMILIES, LABELLED, TAGGED, TEXTS, At, same_weights, tiny_config, tiny_dls, tiny_learner, weights
from peft import LoraConfig, PeftModel, PrefixTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import (
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from fasthugs.cli.main import main
from fasthugs.lm import (
    ClassifierDataLoaders,
    FasthugsError,
    FasthugsWarning,
    TaggerDataLoaders,
    classifier_learner,
    extend_tokenizer,
    load_pretrained,
    mlm_learner,
    tagger_learner,
)

SIZES = {"valid_pct": 0.2, "max_seq_len": 16, "bs": 13, "device": "cpu"}
JOBS = {
    "masked": (tiny_dls, mlm_learner, AutoModelForMaskedLM),
    "classify": (
        lambda tok: ClassifierDataLoaders.from_df(LABELLED, tok, **SIZES),
        classifier_learner,
        AutoModelForSequenceClassification,
    ),
    "tag": (
        lambda tok: TaggerDataLoaders.from_source(TAGGED, tok, **SIZES),
        tagger_learner,
        AutoModelForTokenClassification,
    ),
}
IDS = torch.arange(5, 25)[None]


def base_of(tok, family="bert", **changes):
    return str(mlm_learner(tiny_dls(tok), tiny_config(family, **changes)).save_pretrained("base"))


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def loaded_whole(auto_class, folder):
    model, report = auto_class.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


@pytest.mark.parametrize(
    "job, family",
    [("masked", family) for family in FAMILIES]
    + [(job, family) for job in ("classify", "tag") for family in ("bert", "roberta", "modernbert", "distilbert")],
)
def test_the_export_and_the_adapter_compute_what_was_trained(tok, job, family):
    (loaders, make, auto_class), base = JOBS[job], base_of(tok, family)
    learn = make(dls := loaders(base), lora=2)
    before = logits(learn.hf_model)
    state = learn.fit_run("run", steps=4, lr=3e-2, restore_best=False)
    trained = logits(learn.hf_model)
    assert not torch.allclose(trained, before, atol=1e-4)

    export = loaded_whole(auto_class, "run/model")
    torch.testing.assert_close(logits(export), trained, atol=1e-5, rtol=1e-5)
    assert make(dls, "run/model").validate()[0] == pytest.approx(state.metrics["valid_loss"], rel=1e-5)
    with_adapter = PeftModel.from_pretrained(auto_class.from_pretrained(base, config=export.config), "run/adapter")
    torch.testing.assert_close(logits(with_adapter), trained, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(logits(load_pretrained("run/checkpoints/step-00000004").hf_model), logits(export))


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_fast_path_gives_the_gradients_of_the_stock_one(tok, family):
    base, found = base_of(tok, family, dropout=0.0), []
    for fast in (True, False):
        learn = mlm_learner(tiny_dls(base), lora=2, fast=fast)
        learn.pretrain(f"run-{fast}", steps=3, lr=1e-2, restore_best=False)
        assert bool(learn.model.encoder) == fast
        found.append(weights(learn))
    torch.testing.assert_close(*found, atol=2e-4, rtol=0)


def test_checkpoints_hold_what_trains_and_resume_exactly(checkpoint, capsys):
    def learner():
        return mlm_learner(tiny_dls(checkpoint), lora=2)

    (calm := learner()).pretrain("calm", steps=9, save_every=3)
    trained = {name: p.numel() for name, p in calm.hf_model.named_parameters() if p.requires_grad}
    assert f"Training {sum(trained.values()):,} of " in capsys.readouterr().out
    assert load_file("calm/checkpoints/step-00000009/model.safetensors").keys() == trained.keys()
    with pytest.raises((OSError, ValueError)):  # and so cannot be taken for a whole model
        AutoModelForMaskedLM.from_pretrained("calm/checkpoints/step-00000009")

    with pytest.raises(ZeroDivisionError):
        learner().pretrain("run", steps=9, save_every=3, cbs=At(5, lambda _: 1 / 0))
    for other in (None, 4):
        with pytest.raises(FasthugsError, match="cannot be resumed.*lora"):
            mlm_learner(tiny_dls(checkpoint), lora=other).pretrain("run", steps=9)
    (resumed := learner()).pretrain("run", steps=9, save_every=3)
    assert same_weights(weights(resumed), weights(calm))


def test_a_checkpoint_is_refused_once_its_base_has_changed(tok):
    mlm_learner(tiny_dls(base := base_of(tok)), lora=2).pretrain("run", steps=2)
    shutil.rmtree(base)
    with pytest.raises(FasthugsError, match="holds only the adapters"):
        load_pretrained("run/checkpoints/step-00000002")
    tiny_learner(tok, seed=7).save_pretrained(base)
    with pytest.raises(FasthugsError, match="holds only the adapters.*has changed"):
        load_pretrained("run/checkpoints/step-00000002")


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_rows_of_added_tokens_train_and_no_others(tok, is_tied):
    base = base_of(tok, tie_word_embeddings=is_tied)
    dls = tiny_dls(extend_tokenizer(base, ["zymurgy", "quux"]), [f"zymurgy quux {text}" for text in TEXTS])
    start, learn = mlm_learner(dls).hf_model, mlm_learner(dls, lora=2)
    learn.pretrain("run", steps=4, lr=1e-2, restore_best=False)
    export = loaded_whole(AutoModelForMaskedLM, "run/model")
    for table in ("get_input_embeddings", "get_output_embeddings"):
        moved = (getattr(export, table)().weight != getattr(start, table)().weight).any(1)
        assert moved.nonzero()[:, 0].tolist() == [len(tok), len(tok) + 1]
    assert export.config.tie_word_embeddings == is_tied
    torch.testing.assert_close(logits(export), logits(learn.hf_model), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(logits(load_pretrained("run/checkpoints/step-00000004").hf_model), logits(export))


def test_a_head_that_the_checkpoint_lacks_trains_whole(checkpoint):
    AutoModelForMaskedLM.from_pretrained(checkpoint).base_model.save_pretrained("headless")
    AutoTokenizer.from_pretrained(checkpoint).save_pretrained("headless")
    with pytest.warns(FasthugsWarning, match="lacks these weights"):
        learn = mlm_learner(tiny_dls("headless"), lora=2)
    trained = {name for name, p in learn.hf_model.named_parameters() if p.requires_grad and "lora_" not in name}
    assert len(trained) == 4 and all("cls.predictions.transform" in name for name in trained)


def _in_place(model, config):
    model.add_adapter(config)
    return model


@pytest.mark.parametrize(
    "adapted", [get_peft_model, lambda model, config: get_peft_model(model, config).get_base_model(), _in_place]
)
def test_a_users_own_adapters_are_exported_merged(checkpoint, adapted, capsys):
    base = AutoModelForMaskedLM.from_pretrained(checkpoint)
    model = adapted(copy.deepcopy(base), LoraConfig(r=2, target_modules=["query", "value"]))
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    mlm_learner(tiny_dls(checkpoint), model).pretrain("run", steps=4, lr=0.1, restore_best=False)
    assert f"Training {trained:,} of " in capsys.readouterr().out
    assert not torch.equal(logits(model), logits(base))
    for found in (loaded_whole(AutoModelForMaskedLM, "run/model"), PeftModel.from_pretrained(base, "run/adapter")):
        torch.testing.assert_close(logits(found), logits(model), atol=1e-5, rtol=1e-5)
    with pytest.raises(FasthugsError, match="given in Python"):
        load_pretrained("run/checkpoints/step-00000004")


def test_what_cannot_work_is_refused_before_training(tok, checkpoint):
    dls, model = tiny_dls(checkpoint), AutoModelForMaskedLM.from_pretrained(checkpoint)
    prompted = get_peft_model(
        copy.deepcopy(model), PrefixTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2)
    )
    for work, message in (
        (lambda: mlm_learner(dls, lora=0), "lora is 0"),
        (lambda: mlm_learner(dls, lora=2.5), "whole number"),
        (lambda: mlm_learner(dls, "tiny", lora=2), "random"),
        (lambda: mlm_learner(dls, get_peft_model(model, LoraConfig()), lora=2), "adapters already"),
        (lambda: mlm_learner(dls, prompted).pretrain("run"), "prompt cannot be merged"),
        (lambda: mlm_learner(dls, lora=2).pretrain("run", prune=0.5), "prune.*lora"),
        (lambda: mlm_learner(dls).save_adapter("adapter"), "no adapter"),
    ):
        with pytest.raises(FasthugsError, match=message):
            work()
    assert not list(Path().rglob("*.safetensors"))


def test_fastais_ways_of_training_leave_the_fixed_weights(checkpoint):
    before = weights(learn := mlm_learner(tiny_dls(checkpoint), lora=2))
    learn.fine_tune(1, 1e-2)
    moved = [name for name, weight in weights(learn).items() if not torch.equal(weight, before[name])]
    assert moved and all("lora_" in name for name in moved)


def test_the_config_of_a_command_repeats_it(checkpoint, corpus):
    flags = ["--steps", "3", "--max-seq-len", "32", "--gradient-checkpointing"]
    assert main(["pretrain", corpus, "--model", checkpoint, "--lora", "2", *flags, "--out", "run"]) == 0
    text = Path("run/config.yml").read_text()
    assert text.startswith("# Repeat") and yaml.safe_load(text)["lr"] > 5e-5
    assert main(["pretrain", "--config", "run/config.yml", "--out", "again"]) == 0
    assert same_weights(*(load_file(f"{run}/model/model.safetensors") for run in ("run", "again")))
    assert json.loads(Path("run/adapter/adapter_config.json").read_text())["r"] == 2


def test_a_comparison_gives_each_model_adapters(checkpoint):
    LABELLED.to_csv("rows.csv", index=False)
    flags = ["--lora", "2", "--seeds", "1", "--steps", "2", "--out", "runs"]
    assert main(["classify", "rows.csv", "--model", checkpoint, *flags]) == 0
    assert len(list(Path("runs").rglob("adapter_model.safetensors"))) == 1


@pytest.mark.xla
def test_adapters_train_on_xla_as_on_the_cpu(tok):
    base = base_of(tok, dropout=0.0)
    for device in ("xla", "cpu"):  # autograd knows only the devices that there were at its first use
        learn = mlm_learner(tiny_dls(base, TEXTS[:40], bs=8), lora=2)
        learn.pretrain(device, steps=3, lr=1e-2, device=device, restore_best=False)
    torch.testing.assert_close(
        *(load_file(f"{run}/model/model.safetensors") for run in ("cpu", "xla")), atol=1e-3, rtol=0
    )
    assert not same_weights(*(load_file(f"{folder}/model.safetensors") for folder in ("xla/model", base)))


def test_the_command_refuses_random_weights_before_it_reads(checkpoint, corpus, capsys):
    for model in (["tiny"], [checkpoint, "--scratch"]):
        assert main(["pretrain", corpus, "--model", *model, "--lora", "2", "--cache-dir", "c", "--out", "run"]) == 1
        assert "lora corrects pretrained weights" in capsys.readouterr().err
    assert not list(Path().iterdir())
