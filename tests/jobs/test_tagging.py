import json
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import FAMILIES, TAGGED, At, logged, same_weights, tiny_tagger, weights
from seqeval.metrics import accuracy_score, classification_report, f1_score, precision_score, recall_score
from transformers import AutoModelForTokenClassification, pipeline

from fasthugs.cli.main import main
from fasthugs.lm import FasthugsError, TaggerDataLoaders, evaluate, load_learner, load_pretrained, tagger_learner

TEXTS = ["the class name is in a tuple", "a list of the module object"]


def spans(found):
    return found[["document", "start", "end", "label"]].values.tolist()


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
def test_it_learns_and_the_stock_pipeline_agrees(any_tok):
    def opens_with_its_space(word):  # else the pipeline takes the space for a word
        return any_tok.tokenize(f" {word}")[0] not in "▁Ġ"

    kept = [[pair for pair in zip(*sentence) if opens_with_its_space(pair[0])] for sentence in TAGGED]
    source = [tuple(map(list, zip(*pairs))) for pairs in kept]
    learn = tiny_tagger(any_tok, "modernbert", source, max_seq_len=32, allow_overlap=True)
    learn.fit_run("run", epochs=10, eval_every=99)
    assert learn.report().f1.tolist() == [1, 1, 1]
    assert set(AutoModelForTokenClassification.from_pretrained("run/model").config.id2label.values()) == {
        *("O", "B-NAME", "I-NAME", "B-TYPE")  # the data are in BIOES, which the pipeline cannot read
    }

    texts = [" ".join(words) for words, _ in source[::7]]
    ours = learn.predict(texts)
    assert set(ours.text) == {"class name", "module object", "list", "tuple", "dictionary"}
    stock = pipeline("token-classification", "run/model", aggregation_strategy="first")(texts)
    theirs = [(texts[n], n, entity) for n, entities in enumerate(stock) for entity in entities]
    # Under some tokenizers the pipeline counts the space before a word as part of it.
    assert spans(ours) == [[n, e["start"] + (t[e["start"]] == " "), e["end"], e["entity_group"]] for t, n, e in theirs]
    assert ours.score.tolist() == pytest.approx([entity["score"] for *_, entity in theirs], rel=1e-4)

    loaded = load_pretrained("run/model")
    pd.testing.assert_frame_equal(loaded.predict(texts), ours, rtol=1e-4)
    assert list(evaluate("run/model", TAGGED, allow_overlap=True).values()) == pytest.approx(
        list(learn.test(TAGGED, True)), rel=1e-4
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_the_stock_loss_and_gradients(tok, family):
    learn = tiny_tagger(tok, family, max_seq_len=40)
    assert bool(learn.model.encoder) == (family in ("bert", "roberta", "xlm-roberta", "modernbert"))
    x, y = batch = learn.dls.train.make_batch(np.arange(9), np.zeros(9, np.uint64))
    assert not x.all()
    stock = learn.hf_model(x, attention_mask=x != 0, labels=y).loss
    learn.dl, learn.training = learn.dls.train, False
    with learn.removed_cbs([learn.recorder, learn.progress]):
        learn.one_batch(0, batch)
    parameters = list(learn.hf_model.parameters())
    gradients = [torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in (learn.loss_grad, stock)]
    torch.testing.assert_close((learn.loss, gradients[0]), (stock, gradients[1]))


def test_the_metrics_are_seqevals_across_windows_and_batches(tok):
    learn = tiny_tagger(tok, max_seq_len=5, bs=7, valid_pct=0.5)
    learn.fit(1, 1.5e-3)  # so that it still makes mistakes
    by_sentence = learn.results().groupby("sentence")
    answers, guesses = (by_sentence[column].agg(list).tolist() for column in ("answer", "tag"))
    expected = [score(answers, guesses) for score in (accuracy_score, precision_score, recall_score, f1_score)]
    assert list(learn.validate())[1:] == pytest.approx(expected) and 0 < expected[-1] < 1
    assert learn.dls.valid.n > 2 * len(answers)
    theirs = classification_report(answers, guesses, output_dict=True, zero_division=0)
    assert learn.report().loc["TYPE"].tolist() == pytest.approx(list(theirs["TYPE"].values()))


def test_a_run_resumes_bit_for_bit_and_knows_its_tags(tok):
    (calm := tiny_tagger(tok, dropout=0.1)).fit_run("calm", epochs=2, accumulate=2)
    for stop in (3, 99):
        learn = tiny_tagger(tok, dropout=0.1)
        learn.fit_run("run", epochs=2, accumulate=2, cbs=At(stop, lambda _: signal.raise_signal(signal.SIGINT)))
    assert same_weights(weights(learn), weights(calm))
    other = [(words, [tag.replace("TYPE", "KIND") for tag in tags]) for words, tags in TAGGED]
    with pytest.raises(FasthugsError, match="the training data.*tags"):
        tiny_tagger(tok, source=other, dropout=0.1).fit_run("run", epochs=2, accumulate=2)


def test_the_best_weights_are_those_of_the_best_f1(tok):
    def overconfident(learn):  # the same guesses, at a far higher loss
        for weight in learn.hf_model.classifier.parameters():
            weight.data.mul_(1000)

    noisy = [(words, ["S-TYPE", *tags[1:]] if n % 9 == 0 else tags) for n, (words, tags) in enumerate(TAGGED)]
    state = tiny_tagger(tok, source=noisy).fit_run("run", steps=3, eval_every=1, cbs=At(2, overconfident))
    rows = [row for row in logged("run") if "valid_loss" in row][1:]
    assert state.best_metrics["valid_f1"] == max(row["valid_f1"] for row in rows)
    assert state.best_metrics["valid_loss"] > min(row["valid_loss"] for row in rows)


def test_predictions_point_into_the_text(tok):
    learn = tiny_tagger(tok, max_seq_len=8)
    learn.hf_model.classifier.bias.data[learn.dls.train.tags.names.index("B-TYPE")] = 99
    texts = ["  A\tlist,\n\n[SEP] 你好", "", "x " * 200]
    found = learn.predict(texts)
    assert found.text.tolist() == ["A", "list", ",", "[", "SEP", "]", "你", "好", *"x" * 200]
    assert [texts[n][start:end] for n, start, end, _ in spans(found)] == found.text.tolist()
    assert spans(learn.predict([["a-b", "c"]])) == [[0, 0, 3, "TYPE"], [0, 4, 5, "TYPE"]]
    assert learn.predict([]).empty and learn.predict(" ").empty
    assert learn.predict(pd.DataFrame({"a": ["no"], "b": ["yes"]}), text_col="b").text.tolist() == ["yes"]


def test_plain_tags_are_scored_by_word(tok):
    learn = tiny_tagger(tok, source=[(words, [f"LONG{len(word) > 3}" for word in words]) for words, _ in TAGGED])
    learn.fit_run("run", epochs=1)
    assert list(evaluate("run/model", [(["a", "list"], ["LONGFalse", "LONGTrue"])])) == ["loss", "accuracy"]
    assert learn.predict("a a list").text.tolist() == ["a", "a", "list"]
    assert learn.report().f1.iloc[-1] == pytest.approx(learn.validate()[1])


def test_a_saved_head_is_kept_only_for_the_same_tags(tok):
    saved = tiny_tagger(tok)
    saved.save_pretrained("model")
    for kind, is_kept in (("TYPE", True), ("WHAT", False)):
        source = [(words, [tag.replace("TYPE", kind) for tag in tags]) for words, tags in TAGGED]
        learn = tagger_learner(TaggerDataLoaders.from_source(source, "model"))
        assert learn.hf_model.classifier.weight.equal(saved.hf_model.classifier.weight) == is_kept


def test_fastais_own_methods_work(tok):
    learn = tiny_tagger(tok)
    learn.fine_tune(1)
    assert "| TYPE" in repr(learn.show_results(show=False))
    learn.export("learner.pkl")
    assert b"dictionary is" not in Path("learner.pkl").read_bytes()
    assert load_learner("learner.pkl").predict(TEXTS).equals(learn.predict(TEXTS))


@pytest.fixture
def tag(capsys):
    Path("data").mkdir()
    for name, part in (("train", TAGGED[20:]), ("dev", TAGGED[:10]), ("test", TAGGED[10:20])):
        lines = ("".join(f"{word} {tag}\n" for word, tag in zip(*sentence)) for sentence in part)
        Path(f"data/{name}.conll").write_text("\n".join(lines))

    def tag(*flags):
        assert main(["tag", "data", "--steps", "3", *flags]) == 0, capsys.readouterr()
        return capsys.readouterr().out

    return tag


def test_the_commands(tag, checkpoint, capsys):
    printed = tag("--model", checkpoint, "--out", "run", "--test", "data", "--label-col", "1")
    written = pd.read_csv("run/predictions.csv")
    assert written.word.astype(str).tolist() == [word for words, _ in TAGGED[10:20] for word in words]
    assert f"On {len(written)} test words" in printed and "NAME" in printed
    assert main(["tag", "--config", "run/config.yml", "--out", "again"]) == 0
    assert Path("again/model/model.safetensors").read_bytes() == Path("run/model/model.safetensors").read_bytes()

    capsys.readouterr()
    assert main(["evaluate", "run/model", "data/test.conll", "--label-col", "1", "--json"]) == 0
    assert f"f1 {json.loads(capsys.readouterr().out)['f1']:.4f}" in printed
    Path("new.txt").write_text("\n".join(TEXTS))
    assert main(["predict", "run/model", "new.txt", "--out", "found.jsonl"]) == 0
    assert spans(pd.read_json("found.jsonl", lines=True)) == spans(load_pretrained("run/model").predict(TEXTS))
    assert main(["fill", "run/model", "a [MASK]"]) == 1 and "not a masked language model" in capsys.readouterr().err


def test_comparisons_and_ensembles(tag, checkpoint):
    table = tag("--model", checkpoint, "--seeds", "2", "--out", "runs").split("Scores from")[1]
    results = pd.read_csv("runs/results.csv")
    assert results.seed.tolist() == [42, 43] and f"{results.f1.mean():.4f}" in table
    tag("--model", checkpoint, "--members", "2", "--out", "two")
    dl = (together := load_pretrained("two/model")).dls.test_dl(TAGGED)
    members = [load_pretrained(f"two/seed-{seed}/model").get_preds(dl=dl)[0] for seed in (42, 43)]
    torch.testing.assert_close(together.get_preds(dl=dl)[0], sum(members) / 2)
