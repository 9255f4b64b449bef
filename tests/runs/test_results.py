"What a run leaves: checkpoints that are models, remembered columns, comparisons and the card."

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import (
    FAMILIES,
    LABELLED,
    LABELLINGS,
    ROOT,
    TAGGED,
    TEXTS,
    At,
    logged,
    same_weights,
    tiny_classifier,
    tiny_config,
    tiny_dls,
    tiny_learner,
    tiny_tagger,
    weights,
)
from huggingface_hub import ModelCard, constants
from safetensors.torch import load_file
from transformers import AutoModelForMaskedLM, AutoModelForPreTraining

from fasthugs import lm
from fasthugs.cli.main import main
from fasthugs.lm import (
    ClassifierDataLoaders,
    FasthugsError,
    FasthugsWarning,
    MLMDataLoaders,
    classifier_learner,
    compare_models,
    compare_runs,
    evaluate,
    load_pretrained,
    mlm_learner,
    train_ensemble,
)
from fasthugs.runs.reports.records import curves_of, loss_figure

FEW = TEXTS[:30]
STORED = ROOT / "tests/stored"
pytestmark = pytest.mark.filterwarnings("error:.*(lacks these weights|does not use):fasthugs.errors.FasthugsWarning")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_is_a_stock_folder_wherever_it_is_copied(tok, family):
    learn = tiny_learner(tok, family, texts=FEW)
    learn.pretrain("run", steps=1)
    shutil.move("run/checkpoints/step-00000001", "kept")
    shutil.rmtree("run")
    assert same_weights(weights(load_pretrained("kept")), weights(learn))
    assert not AutoModelForMaskedLM.from_pretrained("kept", output_loading_info=True)[1]["missing_keys"]


def test_a_run_is_a_model_while_it_goes_on(tok, corpus):
    def same_as_now(learn):
        seen.append(same_weights(weights(mlm_learner(early.setdefault("dls", tiny_dls("run", FEW)))), weights(learn)))

    def commands(learn):
        assert main(["evaluate", "run", corpus, "--against", "run/checkpoints/step-00000003"]) == 0
        assert main(["inspect", corpus, "--model", "run"]) == 0

    seen, early, run = [], {}, {"save_every": 1, "keep": 1, "restore_best": False}
    looks = [At(1, same_as_now), At(3, same_as_now), At(3, commands), At(5, same_as_now)]
    for look in looks:
        look.order = 99  # after the checkpoint
    for steps in 4, 6:  # the second time, beyond a `model/`
        tiny_learner(tok, texts=FEW).pretrain("run", steps=steps, eval_every=9, cbs=looks, **run)
    assert seen == [True] * 3
    with pytest.raises(FasthugsError, match="no checkpoint .* now has .*step-00000006"):
        load_pretrained("run/checkpoints/step-00000001")


def test_a_checkpoint_keeps_the_pooler_for_a_classifier(tok):
    base = AutoModelForPreTraining.from_config(tiny_config(vocab_size=len(tok)))
    base.save_pretrained("base"), tok.save_pretrained("base")
    mlm_learner(tiny_dls("base", FEW)).pretrain("run", steps=1)
    learn = classifier_learner(ClassifierDataLoaders.from_df(LABELLED, "run/checkpoints/step-00000001"))
    assert torch.equal(learn.hf_model.bert.pooler.dense.weight, base.bert.pooler.dense.weight)


@pytest.mark.parametrize("labelling", LABELLINGS)
def test_a_classifier_reads_as_it_was_trained_to(tok, labelling):
    learn = tiny_classifier(tok, labelling)
    learn.fit_run("run", steps=1)
    for loaded in map(load_pretrained, ["run", "run/checkpoints/step-00000001"]):
        pd.testing.assert_frame_equal(loaded.predict(LABELLED), learn.predict(LABELLED))
        assert list(loaded.test(LABELLED, True)) == pytest.approx(list(learn.test(LABELLED, True)))


def test_remembered_columns_give_way(tok, checkpoint):
    frame = pd.DataFrame({"text": FEW[::-1], "remark": [text[:40] for text in FEW], "other": FEW})
    frame.to_csv("all.csv", index=False), frame[["text"]].to_csv("lacking.csv", index=False)
    dls = MLMDataLoaders.from_df(frame, checkpoint, text_col="remark", device="cpu")
    mlm_learner(dls).pretrain("run", steps=1)
    evaluate = partial(lm.evaluate, allow_overlap=True)  # since these are the texts that it was trained on
    load_pretrained("run").save_pretrained("again")
    remarks, texts = (evaluate("run", list(frame[name]))["loss"] for name in ("remark", "text"))
    assert evaluate("again", "all.csv")["loss"] == pytest.approx(remarks) != texts
    assert evaluate("run", "all.csv", text_col="text")["loss"] == pytest.approx(texts)
    assert evaluate("run", "lacking.csv")["loss"] == pytest.approx(texts)
    with pytest.raises(FasthugsError, match="no column 'remark'"):
        evaluate("run", "lacking.csv", text_col="remark")
    base = evaluate(checkpoint, list(frame["remark"]))["loss"]
    table = compare_models([checkpoint, "run"], "all.csv", allow_overlap=True)
    assert table["loss"].tolist() == pytest.approx([base, remarks])


@pytest.mark.parametrize("run", ["adapting", "scratch", "classifier", "run"])
def test_a_released_checkpoint_is_a_model(run, monkeypatch):
    for name in ("format-1", "release-0.1.0"):
        shutil.copytree(STORED / name, ".", dirs_exist_ok=True)
    files, [checkpoint] = sorted(Path(run).rglob("*")), Path(run).glob("checkpoints/*")
    saved, config = load_file(checkpoint / "model.safetensors"), Path(run, "config.yml")
    monkeypatch.setenv("FASTHUGS_CACHE", "cache")
    settings = config.read_text()
    config.write_text(re.sub(r"(?m)^model: .*", "model: gone/and/lost", settings))
    with pytest.raises(FasthugsError, match="only weights.*resume the run"):
        load_pretrained(run)
    config.write_text(settings)
    for learn in map(load_pretrained, [run, checkpoint]):
        assert all(torch.equal(weight, weights(learn)[name]) for name, weight in saved.items())
    assert "p_cat" in learn.predict("the cat") if run == "classifier" else len(learn.fill_mask("the [MASK]")) == 5
    assert sorted(Path(run).rglob("*")) == files and learn.first_pass  # it has seen the first passes


def test_runs_are_compared_by_the_weights_they_kept(tok):
    for name, lr in ("calm", 1e-3), ("wild $^$", 3.0):
        tiny_learner(tok, texts=FEW).pretrain(name, steps=4, lr=lr, eval_every=1)
    table = compare_runs(["calm", "wild $^$", "./calm"], plot="plots/both.svg")
    best = min(logged("wild $^$")[1:], key=lambda record: record["valid_loss"])
    assert best["step"] < 4 and table.loc["wild $^$", "valid_loss"] == best["valid_loss"]
    assert list(table)[-2:] == ["valid_perplexity", "lr"] and table["steps_done"].tolist() == [4, 4]
    assert "wild $^$: validation" in Path("plots/both.svg").read_text()
    compare_runs(["calm"], plot="plots/both.svg")

    Path("mine.png").write_text("mine")
    for plot, message in ("mine.png", "did not draw"), ("calm/loss.png", "replace the input"), ("a.txt", "no kind"):
        with pytest.raises(FasthugsError, match=message):
            compare_runs(["calm"], plot=plot)
    with pytest.raises(FasthugsError, match="no metrics.jsonl"):
        compare_runs(["calm", "calm/model"])
    tiny_learner(tok, texts=TEXTS[30:60]).pretrain("other", steps=1)
    with pytest.warns(FasthugsWarning, match="differ in their validation data"):
        compare_runs(["calm", "other"])


def test_the_command_compares_finished_and_stopped_runs(tok, capsys):
    shutil.copytree(STORED / "release-0.1.0/adapting", "stopped")
    train_ensemble(lambda dls: mlm_learner(dls, tiny_config()), tiny_dls(tok, FEW), "seeds", members=2, steps=1)
    capsys.readouterr()
    assert main(["compare", "seeds", "stopped", "--json"]) == 0 and Path("comparison.png").exists()
    rows = json.loads(capsys.readouterr().out)
    assert [(Path(row["run"]).name, row["seed"]) for row in rows] == [("seed-42", 42), ("seed-43", 43), ("stopped", 42)]
    assert main(["compare", "seeds", "stopped"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"(?m)^steps_done +1 +1 +4$", printed) and re.search(
        r"(?m)^strategy +token +token +word$", printed
    )


def test_the_plot_is_by_tokens_and_names_each_watched_text():
    records = [{"step": step, "tokens": 50 * step, "loss": 3.0 + step % 2} for step in range(1, 401)]
    records[-1] |= {"valid_loss": 3.4, "valid_loss__wiki": 4.0}
    figure = loss_figure(curves_of(records))
    training, *_, watched = figure.axes[0].lines
    assert [text.get_text() for text in figure.legends[0].get_texts()][1:] == ["validation", "_wiki"]
    assert list(watched.get_xydata()[0]) == [20_000, 4] and abs(training.get_ydata()[20:] - 3.5).max() < 0.1


@pytest.mark.parametrize("kind", ["masked", "tagger", *LABELLINGS])
def test_a_card_can_be_published_and_its_example_runs(tok, kind, monkeypatch, capsys, tmp_path):
    makers = {"masked": lambda: tiny_learner(tok, texts=FEW), "tagger": lambda: tiny_tagger(tok)}
    learn = makers[kind]() if kind in makers else tiny_classifier(tok, kind)
    learn.fit_run("secret-run", steps=2, restore_best=False)
    card, (first, *_, last) = ModelCard.load("secret-run/model/README.md"), logged("secret-run")
    assert card.data.library_name == "transformers" and f'"{card.data.pipeline_tag}"' in card.text
    assert f"| valid_loss | {first['valid_loss']:.5g} | {last['valid_loss']:.5g} |" in card.text
    documents = [int(count) for count in re.findall(r"documents \| (\d+)", card.text)]
    assert sum(documents) == {"masked": len(set(FEW)), "tagger": 90}.get(kind, len(LABELLED))
    assert not re.search(f"secret|{re.escape(tmp_path.name)}|animal|price|NAME", card.content)
    monkeypatch.chdir("secret-run/model")
    assert Path(re.search(r"!\[.*\]\((.*)\)", card.text)[1]).read_bytes().startswith(b"\x89PNG")
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card.text, re.S)[1], {})
    assert "'score'" in (printed := capsys.readouterr().out) or (kind, printed) == ("tagger", "[]\n")  # no entity


def test_a_card_numbers_the_watched_texts(tok):
    Path("diary.txt").write_text("\n".join(TEXTS[40:50]), encoding="utf-8")
    tiny_learner(tok, texts=FEW).pretrain("run", steps=1, watch="diary.txt")
    card, losses = Path("run/model/README.md").read_text(), [record["valid_loss_diary"] for record in logged("run")]
    assert "| loss on watched text 1 | {:.5g} | {:.5g} |".format(*losses) in card and "diary" not in card
    assert compare_runs(["run"])["valid_loss_diary"].item() == losses[1]


def test_a_plain_fit_leaves_its_columns_and_sizes_too(tok):
    learn = tiny_classifier(tok, "pairs")
    learn.fit(1)
    loaded = load_pretrained(learn.save_pretrained("out"))
    for texts in LABELLED, ("a cat", "cat"):
        pd.testing.assert_frame_equal(loaded.predict(texts), learn.predict(texts))
    assert f"| training documents | {learn.dls.train.n} |" in Path("out/README.md").read_text()


def test_a_tagger_remembers_its_columns(tok):
    frame = pd.DataFrame(TAGGED, columns=["mots", "marques"])
    learn = tiny_tagger(tok, source=frame, text_col="mots", label_col="marques")
    learn.fit_run("run", steps=1)
    assert list(evaluate("run/checkpoints/step-00000001", frame, allow_overlap=True).values()) == pytest.approx(
        list(learn.test(frame, True))
    )


def test_a_card_names_a_base_only_if_it_is_on_the_hub(checkpoint, monkeypatch, tmp_path):
    repo = tmp_path / "hub/models--org--base"
    shutil.copytree(checkpoint, repo / "snapshots" / (commit := "a" * 40))
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    load_pretrained("org/base").save_pretrained("secret/first")
    shutil.copytree(checkpoint, "secret/local")
    learners = [load_pretrained(f"secret/{name}") for name in ("first", "local")]
    shutil.rmtree("secret")
    for learn, base in zip(learners, ["org/base", None]):
        card = ModelCard.load(learn.save_pretrained("out") / "README.md")
        assert card.data.base_model == base and "secret" not in card.content
        assert "secret" not in json.dumps([file.read_text() for file in Path("out").glob("*.json")])
