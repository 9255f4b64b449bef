"No score comes from text that the model was trained on, or that chose its weights."

import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import LABELLED, TAGGED, TEXTS, UNSEEN, logged, tiny_classifier, tiny_dls, tiny_learner
from hypothesis import given
from hypothesis import strategies as st

from fasthugs.cli.main import main
from fasthugs.hub import last_export
from fasthugs.lm import (
    Checkpointing,
    ClassifierDataLoaders,
    ColReader,
    DataBlock,
    EarlyStoppingCallback,
    FasthugsError,
    FasthugsWarning,
    MLMBlock,
    MLMDataLoaders,
    TaggerDataLoaders,
    compare_models,
    evaluate,
    extend_tokenizer,
    mlm_learner,
    shrink,
    train_tokenizer,
    transplant,
)
from fasthugs.text.reading.documents import Pair
from fasthugs.text.split import Keyed, Split

PAGES = [f"This is the text of page {number}." for number in range(400)]


def held_out(documents, **options):
    [(_, numbers)] = Split([Keyed.of(documents)], **options).sides[1]
    return [documents[number] for number in numbers]


def write(name, texts):
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".conll"):
        lines = ("".join(f"{word} {'B-N' if word.isdigit() else 'O'}\n" for word in text.split()) for text in texts)
        Path(name).write_text("\n".join(lines))
    else:
        pd.DataFrame({"text": texts, "label": [random.Random(text).choice("ab") for text in texts]}).to_csv(
            name, index=False
        )
    return name


def numbered(start, end):
    return [f"the name of it is {number}" for number in range(start, end)]


@pytest.fixture
def command(checkpoint, capsys):
    def run(words, code=0):
        assert main([*words.split(), "--model", checkpoint, "--out", "run"]) == code
        return "".join(capsys.readouterr())

    return run


def trained_rows(printed):
    return int(re.search(r"on (\d+) rows", printed)[1])


@pytest.mark.parametrize(
    "change",
    [str.upper, " {} ".format, lambda text: text.replace(" ", "\xa0\n"), lambda text: text.replace("e", "é\u200b")],
)
def test_copies_that_differ_in_spacing_case_or_accents_stay_together(change):
    valid = held_out([*PAGES, *map(change, PAGES)], valid_pct=0.2)
    assert len(valid) > 100 and valid[len(valid) // 2 :] == list(map(change, valid[: len(valid) // 2]))


@given(st.integers(100, 400), st.integers(0, 1000), st.randoms(use_true_random=False))
def test_a_side_depends_neither_on_the_mix_nor_on_the_order(count, others, generator):
    mix = PAGES[:count] + [f"Another text, number {number}." for number in range(others)]
    generator.shuffle(mix)
    assert set(held_out(mix)) & set(PAGES) == set(held_out(PAGES)) & set(PAGES[:count])


@pytest.mark.parametrize("question", ["Why {}?", "A question that is longer than any of the pages, number {}?"])
@pytest.mark.parametrize("order", [1, -1])
def test_pairs_that_share_a_paragraph_stay_together(question, order):
    pairs = [Pair(*(question.format(5 * n + k), page)[::order]) for n, page in enumerate(PAGES) for k in range(5)]
    pages = [pair[::order][1] for pair in held_out(pairs)]
    assert len(pages) == 5 * len(set(pages)) > 40


@pytest.mark.parametrize("second", ["yes", "Say whether this is true."])
def test_an_answer_or_an_instruction_ties_no_pairs_together(second):
    assert [pair.first for pair in held_out([Pair(page, second) for page in PAGES])] == held_out(PAGES)


def test_a_large_corpus_spares_5000_and_a_flood_of_copies_none():
    keys = np.arange(200_000, dtype=np.uint64)
    train, valid = [len(side[0][1]) for side in Split([Keyed(keys, keys[:, None])]).sides[:2]]
    assert (train, valid) == (195_000, 5000)
    assert all("[deleted]" not in held_out(PAGES + ["[deleted]"] * 200, valid_pct=0.5, seed=seed) for seed in range(9))


@given(st.lists(st.integers(1, 30), min_size=2, max_size=8), st.integers(0, 99))
def test_each_class_is_on_every_side_that_it_can_be(tok, sizes, seed):
    rows = [(f"name {label} {n}", f"c{label}") for label, size in enumerate([9, *sizes]) for n in range(size)]
    dls = ClassifierDataLoaders.from_df(pd.DataFrame(rows, columns=["text", "label"]), tok, seed=seed, test_pct=0.05)
    train, valid, test = (np.bincount(dl.answers(), minlength=len(sizes) + 1) for dl in dls.loaders)
    assert (train + valid + test).tolist() == [9, *sizes] and train.all()
    assert (valid > 0).tolist() == [size > 1 for size in (9, *sizes)] and (test > 0)[train + test > 1].all()


def test_a_rare_type_of_entity_is_on_both_sides(tok):
    rare = [(["a", "name", str(n)], ["O", "S-RARE", "O"]) for n in range(2)]
    dls = TaggerDataLoaders.from_source(TAGGED + rare, tok)
    assert all("RARE" in {entity.type for own in dl.answers() for entity in own} for dl in dls.loaders)


@pytest.mark.parametrize("job, ending", [("classify", "csv"), ("tag", "conll")])
def test_what_is_named_as_held_out_is_not_trained_on(command, job, ending):
    train, dev, test = (
        write(f"{name}.{ending}", numbered(*span)) for name, span in zip("abc", [(0, 60), (0, 20), (10, 30)])
    )
    printed = command(f"{job} {train} --valid {dev} --test {test} --steps 1")
    assert trained_rows(printed) == 30 and "Left 10 document(s) out of validation" in printed
    assert re.search(rf"On {20 if job == 'classify' else 120} test", printed)
    assert "Every training document is in the test text" in command(f"{job} {train} --test {train}", code=1)


@pytest.mark.parametrize("job, ending", [("pretrain", "csv"), ("classify", "csv"), ("tag", "conll")])
@pytest.mark.parametrize("data", ["set", "set/*"])
def test_files_called_dev_and_test_are_not_trained_on(command, job, ending, data):
    for name, span in (("train", (0, 30)), ("dev", (30, 40)), ("test", (40, 60))):
        write(f"set/{name}.{ending}", numbered(*span))
    assert trained_rows(command(f"{job} {data} --steps 1")) == 30
    assert "does not repeat" not in Path("run/config.yml").read_text()
    write(f"set/more.{ending}", numbered(60, 70))
    assert f"more.{ending} is neither" in command(f"{job} {data} --steps 1", code=1)


def test_articles_about_trains_and_tests_are_a_corpus(tok):
    for number, name in enumerate(["train_robbery", "test_match", "a", "b", "c"]):
        write(f"set/{name}.csv", numbered(number, number + 1))
    assert MLMDataLoaders.from_files("set", tok, valid_pct=0).train.n == 5
    assert MLMDataLoaders.from_files("set/t*", tok, valid_pct=0).train.n == 2


@pytest.mark.parametrize(
    "names, trained",
    [
        ("strength-training child-development blood-test", 3),
        ("web-development software-testing nutrition", 3),
        ("reviews more test", 2),
        ("imdbTrain imdbTest", 1),
        ("TrainData TestData", 1),
        ("train_val test", 1),
        ("train test_with_labels dev", 1),
        ("train-00000-of-00002 train-00001-of-00002 test-00000-of-00001", 2),
        ("en_ewt-ud-train en_ewt-ud-dev", 1),
    ],
)
def test_parts_are_told_from_topics(tok, names, trained):
    for number, name in enumerate(names.split()):
        write(f"set/{name}.csv", numbered(number, number + 1))
    assert MLMDataLoaders.from_files("set", tok, valid_pct=0).train.n == trained


def test_a_paragraph_with_many_questions_in_the_test_set_is_not_trained_on():
    def pairs(pages, kind, count):
        return [Pair(page, f"{kind} question, number {n}, on {page}") for page in pages for n in range(count)]

    train, test = Keyed.of(pairs(PAGES[:40], "A training", 3)), Keyed.of(pairs(PAGES[:5], "A test", 12))
    with pytest.warns(FasthugsWarning, match="Left 15 document"):
        assert len(Split([train], test=[test], valid_pct=0).sides[0][0][1]) == 105


def test_a_run_separates_the_copies_that_a_datablock_has_on_both_sides(checkpoint):
    frame = pd.DataFrame({"text": numbered(0, 40) + numbered(30, 50)})
    block = DataBlock(MLMBlock(checkpoint), get_x=ColReader("text"), splitter=lambda _: (range(40), range(40, 60)))
    with pytest.warns(FasthugsWarning, match="Left 10 document"):
        (learn := mlm_learner(block.dataloaders(frame, bs=8))).pretrain("run", steps=1)
    assert learn.dls.train.document_count == 30


@pytest.mark.parametrize("way", ["shrunk", "transplanted", "saved", "copied", "checkpoints", "paragraphs", "no record"])
def test_what_was_trained_on_is_known_wherever_the_model_goes(checkpoint, way):
    Path("a.txt").write_text("\n\n".join(f"{text}\nand {text}" for text in numbered(0, 40)))
    reading = {"unit": "paragraph"} if way == "paragraphs" else {}
    learn = mlm_learner(MLMDataLoaders.from_files("a.txt", checkpoint, valid_pct=0, device="cpu", **reading))
    if way in ("saved", "copied", "checkpoints"):
        learn.fit(1, 1e-2, cbs=[Checkpointing("model")] * (way == "checkpoints"))
    else:
        learn.pretrain("model" if way in ("paragraphs", "no record") else "run", steps=2)
    {
        "shrunk": lambda: shrink("run", "a.txt", "model"),
        "transplanted": lambda: transplant("run", "a.txt", "model", vocab_size=300, kind="bpe"),
        "saved": lambda: learn.save_pretrained("model"),
        "copied": lambda: shutil.copytree(learn.save_pretrained("first"), "model"),
        "no record": lambda: Path("model/seen.safetensors").unlink(),
    }.get(way, list)()
    with pytest.raises(FasthugsError, match="None of these texts can be scored"):
        evaluate("model", "a.txt")
    assert evaluate("model", numbered(50, 60))["loss"] > 0


def test_a_learner_remembers_all_its_fits_but_no_trial(tok):
    learn, first, second = tiny_learner(tok, texts=numbered(0, 40), valid_pct=0), numbered(0, 40), numbered(40, 80)
    learn.lr_find(num_it=5, show_plot=False, suggest_funcs=None)
    assert learn.test(first)
    learn.fit(1)
    learn.dls = tiny_dls(tok, second, valid_pct=0)
    learn.fit(1)
    with pytest.raises(FasthugsError, match="None of these texts can be scored"):
        learn.test(first + second)


def test_texts_by_which_fastai_stopped_early_give_no_score(tok):
    (learn := tiny_classifier(tok)).fit_run("run", steps=2, cbs=EarlyStoppingCallback())
    assert "valid_accuracy" not in Path("run/model/README.md").read_text()
    with pytest.raises(FasthugsError, match="chose its weights"):
        evaluate("run", LABELLED[LABELLED.text.isin(learn.dls.valid.documents())])


def test_watched_text_in_the_training_folder_is_left_out(command):
    write("set/domain.csv", numbered(0, 30)), write("set/general.csv", numbered(30, 60))
    assert trained_rows(command("pretrain set --watch set/general.csv --valid-pct 0 --steps 1")) == 30


@pytest.mark.parametrize("flags, side", [("", "validation"), ("--restore-best", "test"), ("--patience 2", "test")])
def test_a_score_never_comes_from_the_texts_that_chose_the_weights(command, flags, side):
    printed = command(f"classify {write('a.csv', numbered(0, 200))} --epochs 4 --lr 1e-2 {flags}")
    loss = float(re.search(rf"On \d+ {side} texts: loss (\d\.\d+)", printed)[1])
    card, validations = (
        Path("run/model/README.md").read_text(),
        [r["valid_loss"] for r in logged("run") if "valid_loss" in r],
    )
    if side == "validation":
        assert last_export(Path("run"))["weights_step"] == logged("run")[-1]["step"]
        assert loss == pytest.approx(validations[-1], abs=1e-4)
        return
    assert "valid_loss" not in card and float(re.search(r"\| loss \| (\S+)", card)[1]) == pytest.approx(loss, abs=1e-4)
    with pytest.warns(FasthugsWarning, match="chose its weights"):
        assert evaluate("run", "a.csv")["loss"] == pytest.approx(
            loss, abs=1e-4
        )  # of all 200, only the test set is left


def test_in_a_comparison_other_texts_choose_the_weights_than_are_scored(command):
    printed = command(f"classify {write('a.csv', numbered(0, 99))} --seeds 1 --steps 1 --restore-best")
    assert "99 texts in 4 folds" in printed and "on 89 rows" in printed and "valid_loss" in logged("run")[-1]


def test_evaluate_leaves_out_what_a_run_or_its_parent_trained_on(tok, checkpoint):
    tiny_learner(tok, texts=TEXTS[:20], valid_pct=0).pretrain("first", steps=1)
    mlm_learner(tiny_dls("first", TEXTS[20:40], valid_pct=0)).pretrain("run", steps=1)
    mixed, fair = [text.upper() for text in TEXTS[:40]] + UNSEEN, compare_models([checkpoint, "run"], UNSEEN)
    for model in ("run", "run/model", "run/checkpoints/step-00000001"):
        with pytest.warns(FasthugsWarning, match="Left 40 of 80"):
            assert evaluate(model, mixed)["loss"] == pytest.approx(fair["loss"]["run"])
    with pytest.warns(FasthugsWarning, match="Left 40 of 80"):
        table = compare_models([checkpoint, "run"], mixed, intervals=True)
    assert table["loss"].tolist() == pytest.approx(fair["loss"].tolist()) and table["loss_n"].tolist() == [40, 40]
    with pytest.raises(FasthugsError, match="trained on them.*allow_overlap"):
        evaluate("run", TEXTS[:40])
    assert evaluate("run", mixed, intervals=True, allow_overlap=True)["loss_n"] == 80
    assert not list(Path("run/model").glob("seen*"))


def test_a_run_does_not_validate_on_what_its_start_trained_on(tok, capsys):
    (first := tiny_learner(tok, valid_pct=0.5)).pretrain("first", steps=1)
    for steps in (1, 2):  # the same again when it goes on
        (learn := mlm_learner(tiny_dls("first", valid_pct=0.5, seed=1))).pretrain("run", steps=steps)
        assert set() < set(learn.dls.valid.plan.parts[0][1]) < set(first.dls.valid.plan.parts[0][1])
        assert "out of validation that the starting model was trained on" in capsys.readouterr().out


def test_a_classifier_says_how_many_scored_texts_were_pretrained_on(tok, capsys):
    LABELLED.to_csv("a.csv", index=False)
    tiny_learner(tok, texts=list(LABELLED["text"]), valid_pct=0).pretrain("adapted", steps=1)
    assert main("classify a.csv --model adapted --steps 1 --out run".split()) == 0
    count = len(pd.read_csv("run/predictions.csv"))
    assert f"{count} of the {count} scored texts were pretrained on" in capsys.readouterr().err


def test_a_tokenizer_learns_no_word_of_the_held_out_text(tok):
    words = ["".join(random.Random(number).choices("qwxzjk", k=9)) for number in range(60)]
    texts = [" ".join([word] * 9) for word in words]
    dls = tiny_dls(tok, texts, seed=3)
    kept = {words[number] for number in dls.train_ds.parts[0][1]}
    trained = train_tokenizer(iter(texts), 5000, "wordpiece", valid_pct=0.1, seed=3)
    for learnt in (trained, extend_tokenizer(tok, texts, valid_pct=0.1, seed=3)):
        assert learnt.get_vocab().keys() & words == kept != set(words)
    Path("a.txt").write_text("\n".join(texts)), Path("b.txt").write_text(texts[0]), Path("c.txt").write_text(texts[1])
    assert main("pretrain a.txt --valid b.txt --watch c.txt --model tiny --steps 1 --out run".split()) == 0
    pieces = json.loads(Path("run/tokenizer/tokenizer.json").read_text())["model"]["vocab"]
    assert pieces.keys() & words == set(words[2:])
