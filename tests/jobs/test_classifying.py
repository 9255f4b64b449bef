import json
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FAMILIES, LABELLED, LABELLINGS, At, same_weights, tiny_classifier, weights
from sklearn.metrics import f1_score
from transformers import pipeline

from fasthugs.cli.main import main
from fasthugs.lm import ClassifierDataLoaders, FasthugsError, FasthugsWarning, classifier_learner, load_pretrained


@pytest.mark.parametrize("labelling", LABELLINGS)
def test_it_learns_and_the_stock_pipeline_agrees(tok, labelling):
    learn = tiny_classifier(tok, labelling, "bert" if labelling == "pairs" else "modernbert")  # BERT has segments
    before = learn.validate()[0]
    learn.fit_run("run", epochs=12, eval_every=99)
    assert learn.validate()[0] < before / 2

    frame = LABELLED[::9]
    ours, pairs = learn.predict(frame), labelling == "pairs"
    inputs = [{"text": a, "text_pair": b} if pairs else a for a, b in zip(frame["text"], frame["thing"])]
    for row, scores in enumerate(pipeline("text-classification", "run/model", top_k=None)(inputs, truncation=True)):
        for score in scores:
            column = "label" if labelling == "number" else f"p_{score['label']}"
            assert ours[column][row] == pytest.approx(score["score"], rel=1e-3)

    loaded = load_pretrained("run/model", **LABELLINGS[labelling])
    pd.testing.assert_frame_equal(loaded.predict(frame), ours, rtol=1e-4)
    assert list(loaded.test(LABELLED, allow_overlap=True)) == pytest.approx(
        list(learn.test(LABELLED, allow_overlap=True)), rel=1e-4
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_stock_loss_and_gradients(tok, family):
    learn = tiny_classifier(tok, "pairs", family, max_seq_len=40)
    x, y = batch = learn.dls.train.make_batch(np.arange(9), np.zeros(9, np.uint64))
    inputs = tok(
        *map(list, zip(*learn.dls.train.documents()[:9])),
        padding=True,
        return_tensors="pt",
        return_token_type_ids=learn.model.uses_segments,
    )
    assert inputs["input_ids"].equal(x) and not x.all()
    stock = learn.hf_model(**inputs, labels=y).loss
    learn.dl, learn.training = learn.dls.train, False
    with learn.removed_cbs([learn.recorder, learn.progress]):
        learn.one_batch(0, batch)
    parameters = list(learn.hf_model.parameters())
    gradients = [torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in (learn.loss_grad, stock)]
    torch.testing.assert_close((learn.loss, gradients[0]), (stock, gradients[1]))


@pytest.mark.parametrize("labelling", ["class", "multi"])
def test_the_metrics_are_scikit_learns(tok, labelling):
    learn = tiny_classifier(tok, labelling, valid_pct=0.5)
    learn.fit(6)
    probabilities, answers = learn.get_preds()
    guesses = probabilities.argmax(1) if labelling == "class" else (probabilities > 0.5).float()
    hits = (guesses == answers).reshape(len(answers), -1).all(1).float().mean().item()
    assert list(learn.validate())[1:] == pytest.approx([hits, f1_score(answers, guesses, average="macro")])


def test_a_run_resumes_bit_for_bit_and_knows_its_labels(tok):
    (calm := tiny_classifier(tok)).fit_run("calm", epochs=2, accumulate=2)
    for stop in (3, 99):
        learn = tiny_classifier(tok)
        learn.fit_run("run", epochs=2, accumulate=2, cbs=At(stop, lambda _: signal.raise_signal(signal.SIGINT)))
    assert same_weights(weights(learn), weights(calm))
    with pytest.raises(FasthugsError, match="the training data.*the labels"):
        tiny_classifier(tok, label_col="thing").fit_run("run", epochs=3, accumulate=2)


def test_predictions_line_up_with_their_texts(tok):
    learn = tiny_classifier(tok)
    texts = ["a long text " * 50, "", "[SEP] oak", " ", "notes.txt"]
    predictions = learn.predict(texts)
    assert predictions["text"].tolist() == texts and predictions["label"].isna().tolist() == [0, 1, 0, 1, 0]
    assert predictions["p_plant"][2] == pytest.approx(learn.predict(texts[2])["p_plant"][0], rel=1e-5)
    assert learn.predict([]).empty and len(learn.results()) == len(learn.dls.valid_ds)
    Path("notes.txt").write_text("one\ntwo")
    with pytest.warns(FasthugsWarning, match="as a text"):
        assert (len(learn.predict("notes.txt")), len(learn.predict(Path("notes.txt")))) == (1, 2)
    with pytest.raises(FasthugsError, match="trained on single texts"):
        learn.predict(("a question", "an answer"))


def test_a_saved_head_is_kept_only_for_the_same_labels(tok):
    saved = tiny_classifier(tok)
    saved.save_pretrained("model")
    for label, is_kept in (
        (LABELLED["label"], True),
        (LABELLED["label"].str.upper(), False),
        (LABELLED["thing"], False),
    ):
        learn = classifier_learner(ClassifierDataLoaders.from_df(LABELLED.assign(label=label), "model"))
        assert learn.hf_model.classifier.weight.equal(saved.hf_model.classifier.weight) == is_kept
        assert learn.hf_model.bert.pooler.dense.weight.equal(saved.hf_model.bert.pooler.dense.weight)


def test_fastais_own_methods_work(tok):
    learn = tiny_classifier(tok)
    learn.fine_tune(1)
    learn.show_results()
    learn.export("learner.pkl")
    assert torch.load("learner.pkl", weights_only=False).predict("oak").equals(learn.predict("oak"))


@pytest.fixture
def classify(capsys):
    LABELLED.to_csv("data.csv", index=False)

    def classify(*flags):
        assert main(["classify", "data.csv", "--label-col", "label", "--steps", "3", *flags]) == 0, capsys.readouterr()
        return capsys.readouterr().out

    return classify


def test_the_commands(classify, checkpoint, capsys):
    printed = classify("--model", checkpoint, "--out", "run", "--max-seq-len", "3")
    assert "macro_f1" in printed and "100.0% of the texts have more than 3 tokens" in printed
    assert list(pd.read_csv("run/predictions.csv"))[:4] == ["text", "answer", "label", "p_animal"]
    assert main(["classify", "--config", "run/config.yml", "--out", "again"]) == 0
    assert Path("again/model/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()

    Path("new.txt").write_text("=cat\noak")
    assert [main(["predict", "run/model", "new.txt", "--out", "new.csv"]) for _ in range(2)] == [0, 1]
    assert pd.read_csv("new.csv")["text"].tolist() == ["'=cat", "oak"]
    assert main(["predict", checkpoint, "new.txt", "--out", "new.jsonl"]) == main(["fill", "run/model", "[MASK]"]) == 1
    capsys.readouterr()
    assert main(["evaluate", "run/model", "data.csv", "--json"]) == 0
    assert list(json.loads(capsys.readouterr().out)) == ["loss", "accuracy", "macro_f1"]


def test_models_are_compared_over_seeds(classify, checkpoint):
    other = str(load_pretrained(checkpoint).save_pretrained("other"))
    flags = ["--model", checkpoint, "--model", other, "--seeds", "2", "--out", "runs", "--test", "test.csv"]
    LABELLED.assign(text="new " + LABELLED["text"]).to_csv("test.csv", index=False)
    table = classify(*flags).split("Scores from")[1]
    results = pd.read_csv("runs/results.csv")
    assert results["seed"].tolist() == [42, 43, 42, 43] and results["loss"].nunique() == 2
    assert f"{results['accuracy'][:2].mean():.4f}" in table and "108 test texts" in table
    notice, again = classify(*flags).split("\n", 1)
    assert "already finished" in notice and again == f"\nScores from{table}"
