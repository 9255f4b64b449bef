import json
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import LABELLED, LABELLINGS, TAGGED, THINGS, same_weights, tiny_learner
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from fasthugs.cli.main import main
from fasthugs.evaluate import self_training, trials
from fasthugs.evaluate.folds import Folds
from fasthugs.evaluate.intervals import Figure
from fasthugs.evaluate.verdict import Evidence, choice_among, verdict_from
from fasthugs.lm import (
    ClassifierDataLoaders,
    FasthugsError,
    FasthugsWarning,
    TaggerDataLoaders,
    best_classifier,
    best_tagger,
    classifier_learner,
    evaluate,
    mlm_learner,
)
from fasthugs.runs.seen import together
from fasthugs.train.optimizer import AdamW

pytestmark = pytest.mark.filterwarnings("ignore:The model in .* has failed")

OTHERS = [f"{thing} is a word {n}" for things in THINGS.values() for thing in things for n in range(6)]
QUICK = {"folds": 2, "steps": 3, "adapt_steps": 2, "max_seq_len": 16}


@pytest.fixture(autouse=True)
def small_students(monkeypatch):
    monkeypatch.setattr(self_training, "_STUDENT_ROWS", 200)


@pytest.fixture
def classify(checkpoint, capsys):
    LABELLED[["text", "label"]].to_csv("few.csv", index=False)
    Path("rest.txt").write_text("\n".join(OTHERS))

    def run(flags, code=0):
        assert main(["classify", "few.csv", "--model", checkpoint, "--max-seq-len", "16", *flags.split()]) == code
        return "".join(capsys.readouterr())

    return run


SHORT = "--unlabelled rest.txt --folds 2 --steps 3 --adapt-steps 2"


def verdict_in(folder):
    return json.loads(Path(folder, "verdict.json").read_text())


def winner(folder):
    return load_file(f"{folder}/model/model.safetensors")


def test_one_command_leaves_one_stock_model_and_a_verdict(classify):
    printed, verdict = classify(f"{SHORT} --out best"), verdict_in("best")
    assert [one["model"] for one in verdict["scores"]] == [*trials.KINDS, "majority class", "TF-IDF"]
    assert 0 <= verdict["low"] <= verdict["estimate"] <= verdict["high"] <= 1 and verdict["metric"] == "accuracy"
    assert f"Chosen: {verdict['chosen']}" in printed and "[10/10]" in printed and Path("best/verdict.png").exists()
    assert sorted(path.name for path in Path("best").iterdir() if path.is_dir()) == ["model"]
    assert AutoModelForSequenceClassification.from_pretrained("best/model").config.id2label[0] == "animal"
    assert pd.read_csv("best/predictions.csv")["text"].tolist() == LABELLED["text"].tolist()
    with pytest.raises(FasthugsError, match="trained on them"):
        evaluate("best", "few.csv")
    notice, again = classify(f"{SHORT} --out best").split("\n", 1)
    assert "already finished" in notice and "[1/10]" not in again
    assert printed.endswith(again.partition("best/model.")[0] + "best/model.\n")
    assert main(["classify", "--config", "best/config.yml", "--out", "again"]) == 0
    assert same_weights(winner("best"), winner("again")) and verdict_in("again") == verdict


def test_it_ends_the_same_however_often_it_is_stopped(classify, monkeypatch):
    classify(f"{SHORT} --out calm")
    step, calls = AdamW.step, []

    def interrupting(self):
        calls.append(step(self))
        if len(calls) % 4 == 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(AdamW, "step", interrupting)
    classify(f"{SHORT} --out stopped", code=130)
    assert "steps (was 3, now 4)" in classify(f"{SHORT} --steps 4 --out stopped", code=1)
    assert "holds a comparison" in classify("--out stopped", code=1)
    command = ["classify", "--config", "calm/config.yml", "--out", "stopped"]
    codes = [main(command) for _ in range(8)]
    assert codes[-1] == 0 and codes.count(130) >= 4 and len(calls) == 2 + 9 * 3
    assert same_weights(winner("calm"), winner("stopped")) and verdict_in("calm") == verdict_in("stopped")


def test_a_time_limit_cuts_the_runs_and_pauses_if_that_is_not_enough(classify):
    assert "cut short" in classify("--unlabelled rest.txt --folds 2 --time-limit 0.01 --out best", code=75)
    steps = json.loads(Path("best/fasthugs-comparison.json").read_text())["steps"][0]
    assert steps["stock"] == 100 and not Path("best/verdict.json").exists()
    classify("--unlabelled rest.txt --folds 2 --out best")
    assert len(Path("best/metrics.jsonl").read_text().splitlines()) in steps.values()


def test_a_dry_run_prices_all_the_work_and_writes_nothing(classify):
    printed = classify(f"{SHORT} --dry-run --out best")
    assert [line.split()[1:4] for line in printed.splitlines()[1:4]] == [
        ["adapting", "1", "2"],
        ["fine-tuning", "6", "3"],
        ["self-training", "3", "3"],
    ]
    assert "expected duration" in printed and not Path("best").exists()


def test_no_label_of_a_fold_reaches_the_models_that_are_scored_on_it(checkpoint, monkeypatch):
    "Their outputs must be exactly the same when that fold's labels are changed."
    monkeypatch.setattr("fasthugs.evaluate.folds.folds_of", lambda store, numbers, count, seed: numbers % count)
    outputs, original = [], trials.Trials.outcomes

    def recording(self, *args):
        outputs.append((found := original(self, *args)).outputs)
        return found

    monkeypatch.setattr(trials.Trials, "outcomes", recording)
    changed = LABELLED.assign(label=LABELLED["label"].where(LABELLED.index % 2 == 1, "stone"))
    for name, labelled in (("true", LABELLED), ("changed", changed)):
        best_classifier(checkpoint, labelled, name, unlabelled=OTHERS, **QUICK)
    assert len(outputs) == 8
    for true, other in zip(outputs[:4], outputs[4:]):
        assert np.array_equal(true[::2], other[::2]) and not np.array_equal(true[1::2], other[1::2])


def test_the_test_set_has_no_say_and_is_never_met(checkpoint):
    test = LABELLED.assign(text="new " + LABELLED["text"])
    shuffled = test.assign(label=np.roll(test["label"], 50))
    a = best_classifier(checkpoint, LABELLED, "a", unlabelled=OTHERS, test=test, **QUICK)
    everything = [*OTHERS, *test["text"], *LABELLED["text"].str.upper()]
    b = best_classifier(checkpoint, LABELLED, "b", unlabelled=iter(everything), test=shuffled, **QUICK)
    assert same_weights(winner("a"), winner("b")) and a.scores == b.scores and a.estimated_on == "108 test texts"
    assert a.estimate == pytest.approx(evaluate("a", test)["accuracy"])


@pytest.mark.parametrize("labelling", ["pairs", "multi", "number"])
def test_every_kind_of_label(checkpoint, labelling):
    unlabelled = LABELLED[["text", "thing"]].assign(text="new " + LABELLED["text"])
    unlabelled = unlabelled if labelling == "pairs" else unlabelled["text"]
    verdict = best_classifier(checkpoint, LABELLED, "best", unlabelled=unlabelled, **QUICK, **LABELLINGS[labelling])
    scores = {one["model"]: one[verdict.metric] for one in verdict.scores}
    assert verdict.metric == ("r2" if labelling == "number" else "accuracy") and 0 <= verdict.low <= verdict.high <= 1
    assert len(scores) == 6 and scores["TF-IDF"] > scores["majority class"]


@pytest.mark.parametrize("options", [{"lora": 2}, {"patience": 1}, {"folds": None, "valid_pct": 0.3, "seeds": 2}])
def test_a_tagger_with_other_settings(checkpoint, options):
    texts = [f"the name of a set is {n}" for n in range(30)]
    verdict = best_tagger(checkpoint, TAGGED, "best", unlabelled=texts, **QUICK | options)
    assert verdict.metric == "f1" and len(pd.read_csv("best/results.csv")) == 4 * options.get("seeds", 1)


def test_a_taggers_unlabelled_text_may_have_a_word_on_each_line(tok):
    sentences = [f"the name of set {n}".split() for n in range(30)]
    forms = {
        "a.txt": (" ", "\n", ""),
        "b.txt": ("\n", "\n\n", ""),
        "c.conll": ("\n", "\n\n", " O"),
        "d.tsv": ("\n", "\n\n", "\tB-X"),
    }
    dls = TaggerDataLoaders.from_source(TAGGED, tok)
    for name, (within, between, tag) in forms.items():
        Path(name).write_text(between.join(within.join(word + tag for word in words) for words in sentences))
        assert [one.words for one in dls.blank_records(dls.unlabelled(name))] == sentences


def test_the_held_out_files_of_an_unlabelled_folder_are_left_out(tok):
    Path("corpus").mkdir()
    for name, texts in (("train", OTHERS[:30]), ("test", OTHERS[30:])):
        Path(f"corpus/{name}.txt").write_text("\n".join(texts))
    assert list(self_training.new_texts(ClassifierDataLoaders.from_df(LABELLED, tok), "corpus")) == OTHERS[:30]


def test_several_models_share_their_folds(tok, checkpoint):
    other = tiny_learner(tok, "roberta").save_pretrained("other")
    verdict = best_classifier([checkpoint, other], LABELLED, "best", unlabelled=OTHERS, **QUICK)
    assert [one["model"] for one in verdict.scores][3:5] == [f"{checkpoint} (self-trained)", "other (stock)"]
    assert {one["accuracy_n"] for one in verdict.scores} == {len(LABELLED)}


def test_copies_share_a_fold_and_conflicting_ones_are_counted(tok, classify):
    copies = pd.concat([LABELLED, LABELLED[:7].assign(label="stone"), LABELLED[-5:]])
    folds = Folds(ClassifierDataLoaders.from_df(copies, tok), None, together([]))
    assert pd.Series(folds.places).groupby(copies["text"].to_numpy()).nunique().max() == 1
    copies[["text", "label"]].to_csv("few.csv", index=False)
    assert "7 text(s) occur with different labels" in classify("--steps 1 --out run")


def test_a_small_run_is_cross_validated_unless_told_otherwise(classify):
    assert "108 texts in 4 folds" in classify("--steps 2 --out run") and not list(Path("run").glob("folds/*/*/"))
    assert "[1/4]" not in classify("--steps 2 --out run") and "[1/4]" in classify("--steps 3 --out run")
    for number, flag in enumerate(["--folds 1", "--valid-pct 0.2", "--test-pct 0.2"]):
        assert "folds" not in classify(f"--steps 2 {flag} --out run{number}")
        assert verdict_in(f"run{number}")["estimated_on"].endswith(("validation texts", "test texts"))


def test_the_card_has_the_verdict_and_a_finished_comparison_says_that_it_is(classify):
    classify(f"{SHORT} --out best")
    card, verdict = Path("best/model/README.md").read_text(), verdict_in("best")
    assert f"expect an accuracy of {verdict['estimate']:.3f}" in card and ("FAILED" in card) == verdict["failed"]
    assert ("self-trained" in card) == (verdict["chosen"] == "self-trained")
    for flags in ("--time-limit 1h", "--dry-run"):
        assert "already finished" in classify(f"{SHORT} --out best {flags}")
    for steps in (1, 1, 2):  # neither a second verdict nor a second export takes it for an edit
        assert "Kept the edited" not in classify(f"--steps {steps} --folds 2 --out run")
        card = Path("run/model/README.md").read_text()
        assert card.count("## What to expect") == 1 and f"of {verdict_in('run')['estimate']:.3f}" in card
    Path("run/model/README.md").write_text("Mine.")
    classify("--steps 2 --folds 2 --out run")
    assert Path("run/model/README.md").read_text() == "Mine."


def test_the_defaults_learn_from_few_labels_and_a_failure_is_called_one(classify, checkpoint):
    assert "FAILED" not in classify("--lr 3e-3 --folds 2 --out learnt") and verdict_in("learnt")["estimate"] > 0.6
    assert "FAILED" in classify("--steps 1 --out idle") and verdict_in("idle")["failed"]
    with pytest.warns(FasthugsWarning, match="has failed"):
        best_classifier(checkpoint, LABELLED, "best", steps=1, folds=2, max_seq_len=16)


def test_the_default_length_and_rate_suit_the_data_and_the_model(tok, checkpoint):
    learn = classifier_learner(ClassifierDataLoaders.from_df(LABELLED[::6], checkpoint, max_seq_len=16, test_pct=0.2))
    assert 200 <= learn.fit_run("few").step < 210
    assert not yaml.safe_load(Path("few/config.yml").read_text())["restore_best"]
    assert [learn.objective.usual_lr(width) for width in (128, 768)] == [5e-4, 4.9e-5]
    adapting = mlm_learner(tiny_learner(tok).dls, checkpoint)
    assert adapting.objective.defaults(adapting.model, adapting.dls)["epochs"] == 20 and adapting.lr == 1.5e-3


def test_bad_input_is_refused_before_any_training(classify):
    Path("same.txt").write_text("\n".join(LABELLED["text"]))
    classify("--steps 1 --folds 1 --out run")
    for flags, cause in {
        "--unlabelled same.txt --out new": "no text beyond the labelled",
        "--unlabelled missing.txt --out new": "No file or folder",
        "--adapt-steps 5 --out new": "give that too",
        "--unlabelled rest.txt --members 2 --out new": "leave out --members",
        "--unlabelled rest.txt --out run": "holds a single run",
    }.items():
        assert cause in classify(flags, code=1) and not Path("new").exists()


def test_a_comparison_goes_on_in_the_folder_of_an_earlier_releases(classify):
    classify("--steps 1 --folds 1 --out old/model-1/seed-42")
    Path("old/fasthugs-runs.json").write_text("{}")
    classify("--steps 1 --seeds 1 --out old")
    assert verdict_in("old") and winner("old/model-1/seed-42")


def simulated(rng, signal):
    "Nearest centroids on four views of 200 points, judged as encoders are. Also gives the winner's true accuracy."
    answers = rng.integers(0, 3, 4200)
    points = rng.normal(size=(4200, 40)) + signal * rng.normal(size=(3, 40))[answers]
    views, folds = {f"view {n}": rng.random(40) < 0.6 for n in range(4)}, np.arange(200) % 4

    def right(view, known, new):
        centres = np.stack([points[known][answers[known] == one].mean(0) for one in range(3)])
        return ((points[new, None] - centres)[..., view] ** 2).sum(2).argmin(1) == answers[new]

    hits = {name: np.zeros(200, bool) for name in views}
    for name, view in views.items():
        for fold in range(4):
            hits[name][folds == fold] = right(view, np.flatnonzero(folds != fold), np.flatnonzero(folds == fold))
    hits |= dict.fromkeys(["majority class", "TF-IDF"], answers[:200] == np.bincount(answers[:200]).argmax())
    evidence = Evidence("", "accuracy", {name: [{"accuracy": Figure.of("share", own)}] for name, own in hits.items()})
    verdict = verdict_from(evidence, choice_among(evidence.candidates, favoured=["view 3"]))
    return verdict, right(views[verdict.chosen], np.arange(200), np.arange(200, 4200)).mean()


@pytest.mark.parametrize("signal", [0, 0.2, 0.5])
def test_the_interval_covers_and_random_labels_give_chance(signal):
    rng = np.random.default_rng(0)
    verdicts, truths = zip(*(simulated(rng, signal) for _ in range(150)))
    covered = np.mean([one.low <= truth <= one.high for one, truth in zip(verdicts, truths)])
    bias, failed = (
        np.mean([one.estimate for one in verdicts]) - np.mean(truths),
        np.mean([one.failed for one in verdicts]),
    )
    print(covered, bias, failed)
    assert covered >= 0.95 and -0.03 < bias < 0.01 and (failed >= 0.95 if not signal else failed < 0.1)
