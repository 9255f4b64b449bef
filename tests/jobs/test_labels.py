"Reading labels from files as people save them, and writing predictions."

import csv
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from helpers import LABELLED, original_rows, tiny_dls
from hypothesis import given
from hypothesis import strategies as st

from fasthugs.lm import ClassifierDataLoaders, FasthugsError, FasthugsWarning
from fasthugs.text.writing import write_table


def read(source, tok, **options):
    dl = ClassifierDataLoaders.from_source(source, tok, valid_pct=0, **options).train
    return list(zip(dl.documents(), dl.labels.decode(dl.answers())))


def table(text, name="a.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "json", "parquet", "xlsx"])
def test_every_format_gives_the_same_labels(tok, suffix):
    frame = pd.DataFrame({"Label ": [10, 2, 2], "remark": ["the first, of all", "a second one", "null and void"]})
    path = f"a.{suffix}"
    if suffix in ("json", "jsonl"):
        frame.astype({"Label ": float}).to_json(path, orient="records", lines=suffix == "jsonl")
    elif suffix in ("csv", "tsv"):
        frame.to_csv(path, sep="," if suffix == "csv" else "\t", index=False)
    else:
        getattr(frame, "to_parquet" if suffix == "parquet" else "to_excel")(path, index=False)
    assert read(path, tok) == list(zip(frame["remark"], ["10", "2", "2"]))


def test_a_dataset_gives_the_names_of_its_classes(tok):
    ds = datasets.Dataset.from_dict({"text": ["a b", "c d"], "label": [1, 0]})
    assert read(ds.cast_column("label", datasets.ClassLabel(names=["no", "yes"])), tok) == [
        ("a b", "yes"),
        ("c d", "no"),
    ]


def test_the_files_of_a_dataset_keep_those_names_and_a_withheld_label_is_none(tok):
    ds = datasets.Dataset.from_dict({"text": ["a b", "c d", "e f"], "label": [1, -1, 0]})
    ds = ds.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    ds.to_parquet("a.parquet"), ds.save_to_disk("saved")
    for source in ("a.parquet", "saved", ds.to_iterable_dataset()):
        with pytest.raises(FasthugsError, match="2: its label is missing"):
            read(source, tok)
        with pytest.warns(FasthugsWarning, match="Skipped 1 broken"):
            assert read(source, tok, skip_broken=True) == [("a b", "yes"), ("e f", "no")]


def test_a_pair_with_one_empty_text_is_an_example(tok):
    frame = pd.DataFrame({"title": ["a b", "c d", None], "body": ["e f", "", "g h"], "label": list("xyx")})
    pairs = [("a b", "e f"), ("c d", ""), ("", "g h")]
    assert read(frame, tok, text_col="title", pair_col="body") == list(zip(pairs, "xyx"))
    rows = original_rows(tiny_dls(tok, pairs, valid_pct=0).train)
    assert sorted(rows) == sorted(map(tuple, tok(*map(list, zip(*pairs)))["input_ids"]))


def test_several_labels_come_as_a_list_a_joined_cell_or_columns(tok):
    expected = [("one", ["a", "b"]), ("two", []), ("three", ["b"])]
    assert read([{"text": text, "label": labels} for text, labels in expected], tok) == expected
    assert read(table("text,label\none,a; b\ntwo,\nthree,b"), tok, label_sep=";") == expected
    assert read(table("text,a,b\none,1,TRUE\ntwo,0,\nthree,no,1.0"), tok, label_col=["a", "b"]) == expected


@pytest.mark.parametrize(
    "text, options, message",
    [
        ("text,label\na b,x\nc d,\ne f,y", {}, "line 3: its label is missing"),
        ("text,klass\na b,x\nc d,y", {}, "no column 'label'.*set label_col to one of 'text', 'klass'"),
        ("id,label\n1,x\n2,y", {}, "no text beside its labels"),
        ("text,label\na b,x\nc d,x", {}, "fewer than two different labels"),
        ('text,label\na b,1\nc d,"1,234"', {"label_kind": "number"}, "line 3: the label '1,234' is no plain number"),
        ("text,a,b\na b,1,0\nc d,2,0", {"label_col": ["a", "b"]}, "line 3: the label column 'a' holds '2'"),
        ("text,label\na b,x\nc d,y", {"valid": [{"text": "e", "label": "z"}]}, "'z' was not seen in training"),
    ],
)
def test_bad_labels_get_a_sentence(tok, text, options, message):
    with pytest.raises(FasthugsError, match=message):
        read(table(text), tok, **options)


def test_a_stray_cell_does_not_turn_numbers_into_classes(tok):
    with pytest.raises(FasthugsError, match="line 4: the label 'high' is no plain number"):
        read(table("text,label\na b,0.5\nc d,2\ne f,high"), tok)
    with pytest.raises(FasthugsError, match="line 4: its label 'n/a' marks a missing value"):
        read(table("text,label\na b,0.5\nc d,2\ne f,n/a"), tok)


def test_plain_text_has_no_labels_and_broken_records_can_be_skipped(tok):
    with pytest.raises(FasthugsError, match="has no columns"):
        read(table("a line\nand another", "a.txt"), tok)
    with pytest.warns(FasthugsWarning, match="Skipped 1 broken"):
        assert read(table("text,label\na b,x\nc d,\ne f,y"), tok, skip_broken=True) == [("a b", "x"), ("e f", "y")]


def test_pretraining_and_classifying_hold_out_the_same_texts(tok):
    options = {"valid_pct": 0.3, "dedupe": True, "seed": 3, "max_seq_len": 64}
    labelled, plain = (
        ClassifierDataLoaders.from_df(LABELLED, tok, **options),
        tiny_dls(tok, LABELLED["text"], **options),
    )
    assert sorted(map(tuple, tok(labelled.valid.documents())["input_ids"])) == sorted(original_rows(plain.valid))


@given(st.integers(1, 20), st.integers(1, 20), st.integers(5, 24))
def test_a_long_pair_is_cut_as_its_tokenizer_cuts_it(tok, first, second, length):
    pair = ("a " * first, "b " * second)
    records = [{"text": pair, "label": label} for label in "xy"]
    x, _ = ClassifierDataLoaders.from_source(records, tok, valid_pct=0, max_seq_len=length).one_batch()
    assert x[0].tolist() == tok(*pair, truncation=True, max_length=length)["input_ids"]


def test_written_text_stays_text():
    texts = ["=1+1", "+49 30", "-x", "@home", " =A1", 'a "b",\r\nc', "कि"]
    frame = pd.DataFrame({"text": texts, "label": -1.5})
    write_table(frame, "a.csv"), write_table(frame, "a.jsonl")
    with open("a.csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file))[1:] == [["'" * (i < 5) + text, "-1.5"] for i, text in enumerate(texts)]
    assert [json.loads(line)["text"] for line in Path("a.jsonl").read_text("utf-8").splitlines()] == texts
