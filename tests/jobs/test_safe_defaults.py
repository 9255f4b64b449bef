"With no flag, a setting is obeyed, nothing of the user's is replaced, and a result is what it seems."

import itertools
import json
import os
import shutil
import signal
import time
import warnings
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.callback.training import GradientClip
from helpers import (
    LABELLED,
    TEXTS,
    At,
    Watch,
    logged,
    same_weights,
    tiny_classifier,
    tiny_config,
    tiny_dls,
    tiny_learner,
    tiny_tagger,
    weights,
)
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from fasthugs.cli.main import main
from fasthugs.jobs.tag import learner as tagging
from fasthugs.lm import (
    Checkpointing,
    ClassificationInterpretation,
    ClassifierDataLoaders,
    FasthugsError,
    FasthugsWarning,
    MLMDataLoaders,
    SafeStep,
    Schedule,
    TokenAccumulation,
    classifier_learner,
    clear_cache,
    evaluate,
    extend_tokenizer,
    load_pretrained,
    mlm_learner,
    probe,
    shrink,
    transplant,
)
from fasthugs.runs.reports import trackers
from fasthugs.text.storage import store


def stop_at(step):
    return At(step, lambda learn: signal.raise_signal(signal.SIGINT))


def rates_in(run):
    return [record["lr"] for record in logged(run) if "lr" in record]


def test_adapting_at_the_default_rate_climbs_slowly_also_when_resumed_extended_or_repeated(checkpoint):
    Path("text.txt").write_text("\n".join(" ".join(text.split()) for text in TEXTS))
    command = ["pretrain", "text.txt", "--model", checkpoint, "--max-seq-len", "32", "--out"]
    assert (
        main([*command, "run", "--steps", "3"])
        == main(["pretrain", "--config", "run/config.yml", "--out", "again"])
        == 0
    )
    assert main([*command, "run", "--steps", "5"]) == 0
    assert rates_in("again") == pytest.approx([1.5e-5, 3e-5, 4.5e-5])
    assert rates_in("run") == pytest.approx([*rates_in("again"), 1.5e-5, 3e-5])
    stages = ["--stages", "{steps: 2, schedule: constant}", "{steps: 2, schedule: linear}"]
    assert main([*command, "staged", *stages]) == 0 and rates_in("staged") == pytest.approx(
        [1.5e-5, 3e-5, 4.5e-5, 6e-5]
    )


@pytest.mark.parametrize("given", [{"lr": 1.5e-3}, {"warmup": 0.06}, {"min_warmup": 0}])
def test_a_chosen_rate_or_warm_up_is_obeyed_and_a_resume_keeps_to_it(tok, checkpoint, given):
    mlm_learner(tiny_dls(tok), checkpoint).pretrain("run", steps=4, cbs=stop_at(2), **given)
    assert mlm_learner(tiny_dls(tok), checkpoint).pretrain("run", steps=4).finished
    assert rates_in("run") == pytest.approx([1.5e-3 * (1 - (step + 0.5) / 4) / 0.94 for step in range(4)])


def saved(run):
    return load_file(f"{run}/model/model.safetensors")


def test_a_paused_run_exits_with_75(corpus, checkpoint):
    command = f"pretrain {corpus} --model {checkpoint} --steps 2 --time-limit 0.001 --out run".split()
    assert [main(command), main(command)] == [75, 0]


def test_a_time_limit_that_is_over_after_one_step_is_refused(tok):
    with pytest.raises(FasthugsError, match="time_limit"):
        tiny_learner(tok).pretrain("run", time_limit=0.01)
    assert not Path("run/model").exists() and tiny_learner(tok).pretrain("run", steps=1).finished


def test_a_flag_that_gives_the_usual_default_still_wins(tok, corpus, capsys):
    tiny_classifier(tok, label_col="thing").fit_run("topics", steps=1)
    LABELLED.assign(text="new " + LABELLED["text"], label="cat").to_csv("a.csv", index=False)
    assert main("evaluate topics a.csv --label-col label --json".split()) == 0
    loss = json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]
    assert (
        loss
        == pytest.approx(evaluate("topics", "a.csv", label_col="label")["loss"])
        != evaluate("topics", "a.csv")["loss"]
    )
    assert (
        main(
            f"pretrain {corpus} --model mini --tokenizer topics --max-seq-len 64 --steps 1 --accumulate 1 "
            "--out run".split()
        )
        == 0
    )
    assert logged("run")[-1]["tokens"] <= 2048


def test_a_text_column_given_for_a_test_stands_alone(tok):
    dls = MLMDataLoaders.from_df(LABELLED, tok, text_col="text", pair_col="thing")
    assert dls.train.has_pairs and not dls.test_dl(LABELLED, text_col="text").has_pairs


@pytest.mark.parametrize("added", [TokenAccumulation(4), SafeStep(0.01), Schedule("cosine"), GradientClip(0.1)])
def test_a_callback_that_is_added_on_resuming_is_a_change(tok, added):
    tiny_learner(tok).fit(1, cbs=Checkpointing("run"))
    with pytest.raises(FasthugsError, match="cannot be resumed"):
        tiny_learner(tok).fit(1, cbs=[Checkpointing("run"), added])


def test_another_config_or_another_built_model_is_a_change(tok, checkpoint):
    mlm_learner(tiny_dls(tok), tiny_config()).pretrain("new", steps=1)
    with pytest.raises(FasthugsError, match="hidden_act .was gelu, now relu"):
        mlm_learner(tiny_dls(tok), tiny_config(hidden_act="relu")).pretrain("new", steps=1)
    first, other = (AutoModelForMaskedLM.from_pretrained(checkpoint) for _ in range(2))
    other.bert.encoder.layer[0].output.dense.weight.data.neg_()
    mlm_learner(tiny_dls(tok), first).pretrain("run", steps=4, cbs=stop_at(2))
    with pytest.raises(FasthugsError, match="starting weights"):
        mlm_learner(tiny_dls(tok), other).pretrain("run", steps=4)
    assert mlm_learner(tiny_dls(tok), first).pretrain("run", steps=4).finished  # the same cell, with its trained model


def test_a_run_that_carries_on_sees_new_batches(tok):
    tiny_learner(tok).pretrain("0", steps=4, cbs=(first := Watch()))
    for run in (1, 2):
        mlm_learner(tiny_dls(str(run - 1))).pretrain(str(run), steps=4, cbs=(later := Watch()))
        assert len(later.seen) == 4 and not any(batch in first.seen for batch in later.seen)
        first.seen += later.seen


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("start", ["parent", "parent/checkpoints/step-00000002"])
def test_a_run_outlasts_what_its_parent_does(tok, corpus, start, lora):
    def child():
        return mlm_learner(MLMDataLoaders.from_files(corpus, start, max_seq_len=48), lora=lora)

    tiny_learner(tok).pretrain("parent", steps=6, keep=1, cbs=stop_at(2))
    child().pretrain("calm", steps=4)
    for run in ("moved on", "gone"):
        child().pretrain(run, steps=4, cbs=stop_at(2))
    tiny_learner(tok).pretrain("parent", steps=6, keep=1)
    child().pretrain("moved on", steps=4)
    shutil.rmtree("parent")
    assert load_pretrained("gone").fill_mask("a [MASK]").size
    assert main(["pretrain", "--config", "gone/config.yml", "--out", "gone"]) == 0
    assert same_weights(saved("moved on"), saved("calm")) and same_weights(saved("gone"), saved("calm"))


def test_a_student_and_a_comparison_outlast_their_parent(tok, corpus):
    tiny_learner(tok).pretrain("parent", steps=1)
    LABELLED.to_csv("a.csv")
    student = f"pretrain {corpus} --model parent --teacher parent --max-seq-len 32 --out student --steps".split()
    comparison = "classify a.csv --model parent --label-col label --steps 2 --seeds 1 --folds 2 --out".split()
    assert main([*student, "1"]) == main([*comparison, "calm"]) == 0
    assert [main([*comparison, out, "--time-limit", "0.01"]) for out in ("moved", "gone")] == [75, 75]
    tiny_learner(tok).pretrain("parent", steps=2)
    assert main([*student, "2"]) == main([*comparison, "moved"]) == 0
    shutil.rmtree("parent")
    assert main([*student, "3"]) == main([*comparison, "gone"]) == 0
    calm, *others = (load_file(f"{out}/model/model.safetensors") for out in ("calm", "moved", "gone"))
    assert all(same_weights(calm, other) for other in others)


def test_an_edited_adapter_or_tokenizer_is_not_replaced(checkpoint, corpus, capsys):
    lora = f"pretrain {corpus} --model {checkpoint} --lora 2 --out run --steps".split()
    tokenizer = f"tokenizer {corpus} --out tok --vocab-size".split()
    for command, file in (lora, "run/adapter/adapter_config.json"), (tokenizer, "tok/tokenizer_config.json"):
        sizes = (1, 2, 3) if command is lora else (300, 310, 320)
        assert main([*command, str(sizes[0])]) == main([*command, str(sizes[1])]) == 0
        Path(file).write_text(edited := Path(file).read_text() + "\n")
        assert main([*command, str(sizes[2])]) == 1 and Path(file).read_text() == edited
        assert "is not as fasthugs wrote it" in capsys.readouterr().err


def test_a_finished_run_gives_its_last_weights_on_request(tok):
    spoil = At(3, lambda learn: learn.hf_model.cls.predictions.bias.data[-1].add_(9))
    assert tiny_learner(tok).pretrain("run", steps=4, eval_every=1, cbs=spoil).best_step < 4
    tiny_learner(tok).pretrain("run", steps=4, eval_every=1, restore_best=False)
    assert same_weights(saved("run"), load_file("run/checkpoints/step-00000004/model.safetensors"))


def test_no_job_replaces_a_model_of_another(tok, checkpoint):
    tiny_learner(tok).pretrain("run", steps=1)
    before = saved("run")
    for job in (
        lambda out: shrink(checkpoint, TEXTS, out),
        lambda out: transplant(checkpoint, TEXTS, out, vocab_size=300),
        lambda out: tiny_learner(tok).save_pretrained(out),
    ):
        with pytest.raises(FasthugsError, match="holds a model from a run"):
            job("run/model")
        job("own"), job("own"), shutil.rmtree("own")
    assert same_weights(saved("run"), before)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_an_edited_card_stays_and_an_edited_model_stops_the_run(tok, has_checksums):
    def edit(name, more):
        Path("run/model", name).write_text(text := Path("run/model", name).read_text() + more)
        if not has_checksums:  # as of an earlier release, and some time later
            Path("run/model/fasthugs-model.json").write_text('{"format": 1}')
            os.utime(Path("run/model", name), (time.time() + 60,) * 2)
        return text

    tiny_learner(tok).pretrain("run", steps=1)
    card = edit("README.md", "Licence: mine.")
    for steps in (2, 3):
        with pytest.warns(FasthugsWarning, match="Kept the edited"):
            tiny_learner(tok).pretrain("run", steps=steps)
        assert Path("run/model/README.md").read_text() == card
        assert f"| steps | {steps} |" in Path("run/model/README.fasthugs.md").read_text()
    config = edit("config.json", "\n")
    assert tiny_learner(tok).pretrain("run", steps=3).finished
    with pytest.raises(FasthugsError, match="config.json is not as fasthugs wrote it.*overwrite"):
        tiny_learner(tok).pretrain("run", steps=4)
    assert Path("run/model/config.json").read_text() == config and logged("run")[-1]["step"] == 3


def test_a_model_that_is_saved_again_keeps_its_card_until_it_is_trained(tok):
    tiny_learner(tok).pretrain("run", steps=1)
    learn, card = mlm_learner(tiny_dls("run/model")), Path("run/model/README.md").read_text()
    assert (learn.save_pretrained("again") / "README.md").read_text() == card and Path("again/loss.png").exists()
    learn.fit(1)
    assert "from random weights" not in (learn.save_pretrained("again") / "README.md").read_text()


def test_a_plot_is_whole_or_as_it_was_and_is_drawn_again(tok, monkeypatch):
    def cut_short(path, content):
        path.open("wb").close()
        raise OSError("No space left on device")

    tiny_learner(tok).pretrain("run", steps=1, watch={"a{b}": ["some other name"]})
    assert main("compare run".split()) == 0
    before = Path("comparison.png").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", cut_short)
        assert main("compare run".split()) == 1 and Path("comparison.png").read_bytes() == before
    Path("run/loss.png").unlink()
    tiny_learner(tok).pretrain("run", steps=1)
    assert Path("run/loss.png").exists()
    tiny_learner(tok).pretrain("run", steps=2)
    assert [("valid_loss_a{b}" in record) for record in logged("run")] == [True, True, False]


@pytest.mark.parametrize(
    "words",
    [
        "shrink M D",
        "transplant M D --vocab-size 300",
        "predict M D",
        "prepare D --model M",
        "tokenizer D",
        "pretrain D --model M",
    ],
)
def test_out_is_tried_before_the_data_is_read(checkpoint, words, capsys):
    Path("D.jsonl").write_text("{broken"), Path("file").touch()
    command = [{"M": checkpoint, "D": "D.jsonl"}.get(word, word) for word in words.split()]
    assert main([*command, "--out", "file/out.csv"]) == 1 and "Could not write file/out.csv" in capsys.readouterr().err


def test_an_export_states_its_length_and_no_path(tok, checkpoint):
    mlm_learner(tiny_dls(tok), "tiny").pretrain("new", steps=1)
    assert (
        AutoTokenizer.from_pretrained("new/model").model_max_length
        == load_pretrained("new").dls.valid.max_seq_len
        == 48
    )
    mlm_learner(tiny_dls(extend_tokenizer(checkpoint, ["angioplasty"]), max_seq_len=16)).pretrain("run", steps=1)
    assert AutoConfig.from_pretrained("run/model").fasthugs["max_seq_len"] == 16
    assert AutoTokenizer.from_pretrained("run/model").model_max_length == 66  # which it had been before
    assert not [file for file in Path("run/model").iterdir() if checkpoint.encode() in file.read_bytes()]


def test_a_tracker_gets_no_path(corpus, checkpoint, monkeypatch):
    told = []
    monkeypatch.setitem(
        trackers.TRACKERS, "tensorboard", lambda start: told.append(start.settings) or trackers.TensorBoard(start)
    )
    mlm_learner(MLMDataLoaders.from_files(corpus, checkpoint)).pretrain("run", steps=1, report_to="tensorboard")
    assert told[0]["data"] == ["corpus.txt"] and "/" not in json.dumps(told)


def test_an_adapter_has_the_bias_of_added_tokens_and_its_copies_can_be_cleared(tok, monkeypatch, tmp_path):
    from peft import PeftModel

    monkeypatch.setenv("FASTHUGS_CACHE", "cache")
    (first := tiny_learner(tok)).hf_model.cls.predictions.bias.data.normal_()
    extended = extend_tokenizer(first.save_pretrained("base"), ["angioplasty"])
    mlm_learner(tiny_dls(extended), lora=2).pretrain("run", steps=1)
    (base := AutoModelForMaskedLM.from_pretrained("base")).resize_token_embeddings(len(extended), mean_resizing=False)
    x, merged = extended("an angioplasty", return_tensors="pt"), AutoModelForMaskedLM.from_pretrained("run/model")
    torch.testing.assert_close(PeftModel.from_pretrained(base, "run/adapter").eval()(**x).logits, merged(**x).logits)
    load_pretrained("run/checkpoints/step-00000001")
    assert (
        list(Path("cache").rglob("*.safetensors")) and clear_cache() and not list(Path("cache").rglob("*.safetensors"))
    )


def test_a_classifier_writes_as_it_reads_and_marks_what_it_cut(tok, monkeypatch):
    frame = LABELLED.assign(label=["+", "-"] * 54)
    classifier_learner(ClassifierDataLoaders.from_df(frame, tok, max_seq_len=8), tiny_config()).save_pretrained("model")
    pd.DataFrame({"text": ["a name", None, "a name " * 9] * 9}).to_csv("a.csv", index=False)
    monkeypatch.setattr(store, "_BATCH_CHARS", 100)
    assert main("predict model a.csv --out b.csv".split()) == 0
    table = pd.read_csv("b.csv")
    assert (
        table["cut"].tolist() == [False, False, True] * 9 and table["label"].isna().tolist() == [False, True, False] * 9
    )
    assert set(table["label"].dropna()) <= {"+", "-"}
    endless = ("a name" for _ in itertools.count())
    assert len(next(load_pretrained("model").predict_in_parts(endless))) == 2


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_tagger_reads_raw_text_as_words_and_in_passages(tokenizers, kind, monkeypatch):
    (learn := tiny_tagger(tokenizers[kind])).fit(3)
    raw, words = (
        'the (class name) of\ta "list" is 3',
        ["the", "(", "class", "name", ")", "of", "a", '"', "list", '"', "is", "3"],
    )
    found = learn.predict(raw)
    assert len(found) and found[["label", "score"]].equals(learn.predict([words])[["label", "score"]])
    assert [raw[start:end] for start, end in zip(found["start"], found["end"])] == found["text"].tolist()
    monkeypatch.setattr(tagging, "_PASSAGE_WORDS", 2), monkeypatch.setattr(tagging, "_WORDS_AT_ONCE", 3)
    learn.hf_model.classifier.bias.data[learn.objective.tags.names.index("I-NAME")] = 100
    assert learn.predict([raw, "", "a"])[["document", "text"]].values.tolist() == [[0, raw], [2, "a"]]


@pytest.mark.parametrize("is_built", [False, True])
def test_a_head_with_the_same_labels_in_another_order_is_kept(checkpoint, is_built):
    names = dict(enumerate(["stone", "animal", "plant"]))
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint, id2label=names)
    model.save_pretrained("other"), AutoTokenizer.from_pretrained(checkpoint).save_pretrained("other")
    rows = model.classifier.weight[[1, 2, 0]].clone()
    given = AutoModelForSequenceClassification.from_pretrained("other") if is_built else None
    assert classifier_learner(ClassifierDataLoaders.from_df(LABELLED, "other"), given).hf_model.classifier.weight.equal(
        rows
    )


@pytest.mark.parametrize("family", ["bert", "distilbert"])
def test_a_regression_in_bf16_can_tell_years_apart(tok, family):
    dls = ClassifierDataLoaders.from_df(LABELLED.assign(label=[2019, 2023] * 54), tok, label_kind="number")
    learn = classifier_learner(dls, tiny_config(family))
    torch.testing.assert_close(learn.get_preds()[0], learn.to_bf16().get_preds()[0], atol=0.05, rtol=0)


def test_transposed_weights_train_as_plain_ones_do(checkpoint):
    shutil.copytree(checkpoint, "views")
    stored = load_file("views/model.safetensors")
    torch.save(
        {name: w.T.contiguous().T if w.ndim == 2 else w.clone() for name, w in stored.items()},
        "views/pytorch_model.bin",
    )
    Path("views/model.safetensors").unlink()
    (plain := mlm_learner(tiny_dls(checkpoint))).pretrain("plain", steps=4)
    mlm_learner(tiny_dls("views")).pretrain("run", steps=4, cbs=stop_at(2))
    (resumed := mlm_learner(tiny_dls("views"))).pretrain("run", steps=4)
    assert same_weights(weights(resumed), weights(plain))


def test_a_deberta_that_detects_replacements_is_no_teacher_but_can_be_adapted(tok):
    file = tiny_learner(tok, "deberta-v2:new-head").save_pretrained("v3") / "model.safetensors"
    save_file(
        {name: w.clone() for name, w in load_file(file).items()} | {"mask_predictions.classifier.bias": torch.zeros(1)},
        file,
    )
    with pytest.raises(FasthugsError, match="detect replaced tokens"):
        mlm_learner(tiny_dls("v3"), teacher="v3")
    assert mlm_learner(tiny_dls(extend_tokenizer("v3", ["angioplasty"])), lora=2).pretrain("run", steps=1).finished


def test_an_unknown_word_wins_no_pair(checkpoint):
    with pytest.warns(FasthugsWarning, match="unknown"):
        assert probe(checkpoint, pairs=[{"good": "the ☃", "bad": "the name"}])["pairs_accuracy"].item() == 0


def test_an_interpretation_shows_a_taggers_words_and_no_control_characters(tok, capsys):
    ClassificationInterpretation.from_learner(learn := tiny_tagger(tok)).show_results([1])
    assert learn.results()["word"][1] in capsys.readouterr().out
    dls = ClassifierDataLoaders.from_df(LABELLED.assign(label=["\x1b[31mred", "blue"] * 54), tok)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a label that is never predicted
        ClassificationInterpretation.from_learner(classifier_learner(dls, tiny_config())).print_classification_report()
    assert r"\x1b[31mred" in capsys.readouterr().out
