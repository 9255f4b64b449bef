"Dotted paths, and the many ways in which JSON holds a table."

import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fasthugs.errors import FasthugsError, FasthugsWarning
from fasthugs.jobs.classify.labels import read_examples
from fasthugs.jobs.classify.options import ClassifierOptions
from fasthugs.text.reading import json_layouts
from fasthugs.text.reading.sources import read_documents

A, B, C = TEXTS = ["The tide came in at noon.", "Nobody had moved the boats.", "By evening two were gone."]
STORIES = [
    {
        "title": "On the shore",
        "meta": {"topic": "sea", "lead": A},
        "parts": [{"body": A, "tags": [{"name": "x"}, {"name": "y"}]}, {"body": B, "tags": []}],
    },
    {"title": "The day after", "meta": {"topic": "loss", "lead": C}, "parts": [{"body": C, "tags": [{"name": "y"}]}]},
]


def saved(content, name="a.json"):
    Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def read(source, *args, **options):
    return list(read_documents(source, *args, **options))


def labelled(source, **options):
    return [example[:2] for example in read_examples(source, ClassifierOptions(**options))]


def stories_as_parquet():
    pq.write_table(pa.Table.from_pylist(STORIES), "a.parquet")
    return "a.parquet"


SOURCES = {
    "json": lambda: saved(STORIES),
    "wrapped": lambda: saved({"version": "1.1", "data": STORIES}),
    "keyed": lambda: saved(dict(zip(["first", "second"], STORIES))),
    "by column": lambda: saved(pd.DataFrame(STORIES).to_json()),
    "jsonl": lambda: saved("\n".join(map(json.dumps, STORIES)), "a.jsonl"),
    "parquet": stories_as_parquet,
    "table": lambda: pa.Table.from_pylist(STORIES),
    "frame": lambda: pd.DataFrame(STORIES),
    "frame of arrays": lambda: pd.read_parquet(stories_as_parquet()),
    "dataset": lambda: datasets.Dataset.from_list(STORIES),
    "dicts": lambda: STORIES,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_path_leads_through_objects_and_lists_in_every_source(kind):
    source = SOURCES[kind]()
    assert read(source, "meta.lead") == read(source, "parts.0.body") == [A, C]
    assert read(source, "parts.body") == read(source, "parts.*.body") == TEXTS
    assert read(source, ("title", "parts.body")) == [("On the shore", A), ("On the shore", B), ("The day after", C)]
    assert labelled(source, text_col="parts.body", label_col="meta.topic") == [(A, "sea"), (B, "sea"), (C, "loss")]
    assert labelled(source, text_col="parts.body", label_col="parts.tags.name") == [
        (A, ["x", "y"]),
        (B, []),
        (C, ["y"]),
    ]
    with pytest.raises(FasthugsError, match="inside its objects or lists.*'parts.body'"):
        read(source)
    with pytest.raises(FasthugsError, match="no column 'parts.bdy' .did you mean 'parts.body'"):
        read(source, "parts.bdy")


def test_a_name_with_a_dot_wins_over_a_path():
    assert read([{"a.b": A, "a": {"b": B}}], "a.b") == read([{"x": {"a.b": A, "a": {"b": B}}}], "x.a.b") == [A]
    assert read(pd.json_normalize(STORIES), "meta.lead") == [A, C]


def test_a_list_of_texts_is_read_item_by_item_when_asked():
    records = [{"title": "On the shore", "lines": TEXTS, "inner": {"lines": [A, B], "ids": [5, 6]}}]
    assert read(records, "lines.*") == TEXTS and read(records, "inner.lines") == [A, B]
    assert read(records, "inner.ids") == [[5, 6]]
    for column, message in [(None, r"'lines\.\*'"), ("lines", r"end text_col with '\.\*'")]:
        with pytest.raises(FasthugsError, match=message):
            read(records, column)


def test_gaps_on_a_path_are_counted_or_named():
    with pytest.warns(FasthugsWarning, match="3 record.s. with no text"):
        assert read([{"a": [{"b": A}, {"b": None}]}, {"a": []}, {"a": None}], "a.b") == [A]
    with pytest.raises(FasthugsError, match="item 2: it has no field 'b'"):
        read([{"a": {"b": A}}, {"a": {"c": B}}], "a.b")
    with pytest.raises(FasthugsError, match="different lists"):
        read([{"q": [{"t": A}, {"t": B}], "a": [{"t": B}, {"t": C}]}], ("q.t", "a.t"))


def test_small_nested_fields_do_not_hide_the_text():
    assert read([{"review": text, "user": {"name": "Ann Lee"}, "tags": ["sea", "boats"]} for text in TEXTS]) == TEXTS
    assert read([{"text": "Short", "replies": [{"text": A}]}]) == ["Short"]
    assert read([{"both": [A, B]}]) == [(A, B)]


@pytest.mark.parametrize("name", ["text", "remark"])
@pytest.mark.parametrize("index", [[0, 1, 2], ["u", "v", "w"]])
@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table", "lists"])
def test_every_orient_of_pandas(orient, index, name):
    frame = pd.DataFrame({"label": ["x", "y", "x"], name: TEXTS}, index=index)
    path = saved(frame.to_dict("list") if orient == "lists" else frame.to_json(orient=orient))
    assert read(path, name) == TEXTS
    if (orient, index[0], name) == ("columns", "u", "remark"):  # nothing tells its rows from its columns
        with pytest.raises(FasthugsError, match="set text_col"):
            read(path)
    else:
        assert read(path) == TEXTS
    assert labelled(path) == list(zip(TEXTS, "xyx"))


@pytest.mark.parametrize(
    "content, column",
    [
        ({f"doc{i}": text for i, text in enumerate(TEXTS)}, None),
        (dict(zip(["tide", "boats", "evening"], TEXTS)), "*"),
        ({f"{i}a": {"title": "A short title", "text": text} for i, text in enumerate(TEXTS)}, None),
        ({"data": {f"r{i}": {"text": text} for i, text in enumerate(TEXTS)}}, "data.*.text"),
        ({"data": [{"text": text} for text in TEXTS]}, "data.text"),
        ({"train": [{"text": text} for text in TEXTS], "test": [{"text": "Other"}]}, "train.text"),
        ({"head": {"ms": 3}, "response": {"docs": [{"text": text} for text in TEXTS]}}, "response.docs.text"),
        ([[i, text] for i, text in enumerate(TEXTS)], 1),
        ([{"text": text, "score": float("nan"), "id": 10**30} for text in TEXTS], None),
    ],
)
def test_other_layouts_are_read_or_their_path_is_named(content, column):
    assert read(saved(content), column) == TEXTS
    if "." in str(column) and not column.startswith("data."):
        with pytest.raises(FasthugsError, match="set text_col") as caught:
            read("a.json")
        assert repr(column) in str(caught.value)


def test_a_doubtful_layout_is_refused():
    with pytest.raises(FasthugsError, match="list 'tags' and beside it.*'story.body'"):
        read(saved({"tags": ["sea", "boats"], "story": {"body": A}}))
    assert read("a.json", "story.body") == [A] and read("a.json", "tags.*") == ["sea", "boats"]
    with pytest.raises(FasthugsError, match="pairs of texts.*position"):
        read(saved([[A, "x"], [B, "y"]]))
    assert read("a.json", (0, 1)) == [(A, "x"), (B, "y")]
    assert labelled("a.json", text_col=0, label_col=1) == [(A, "x"), (B, "y")]
    assert read(saved([[A, B], [B, C]])) == [(A, B), (B, C)]


def test_an_object_beyond_the_limit_has_its_list_streamed(monkeypatch):
    monkeypatch.setattr(json_layouts, "MAX_DOCUMENT_CHARS", 100)
    monkeypatch.setattr(json_layouts, "_CHUNK_CHARS", 64)
    for column in ("parts.body", "data.parts.body"):
        assert read(saved({"version": 2, "data": STORIES * 5}), column) == TEXTS * 5
    assert read(saved({str(i): A for i in range(50)})) == [A] * 50
    with pytest.raises(FasthugsError, match="thousands of digits"):
        read(saved(json.dumps({"data": [*STORIES * 99, "N"]}).replace('"N"', "9" * 5000)), "title")

    news, books = [{"text": A}] * 9, [{"text": B}] * 9
    with pytest.raises(FasthugsError, match="lists 'news' and 'books'"):
        read(saved({"news": news, "sizes": [9, 9], "books": books}))
    assert read("a.json", "news.text") == [A] * 9 and read("a.json", "books.text") == [B] * 9
    with pytest.raises(FasthugsError, match="list 'news' and beside it"):
        read(saved({"news": news, "books": {"b1": books[0]}}))


@pytest.mark.parametrize("size", range(1, 12))
def test_where_a_chunk_ends_makes_no_difference(monkeypatch, size):
    monkeypatch.setattr(json_layouts, "_CHUNK_CHARS", size)
    assert read(saved([A, 1234567.5, {"text": "é", "ok": False}, 1e-30])) == [A, "1234567.5", "é", "1e-30"]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_escapes_do_not_count_towards_the_limit(name):
    text = "潮水" * 3_000_000
    assert read(saved({"text": text}, name)) == [text]


@pytest.mark.parametrize("depth", [40, 900, 100_000])
@pytest.mark.parametrize("opening, closing", [("[", "]"), ('{"a":', "}")])
def test_deep_json_gets_a_sentence(depth, opening, closing):
    deep = opening * depth + "1" + closing * depth
    for name, content in [("a.json", deep), ("b.json", f'[{{"text": {deep}}}]'), ("a.jsonl", f'{{"text": {deep}}}')]:
        for column in (None, "text.a"):
            with pytest.raises(FasthugsError, match=name):
                read(saved(content, name), column)
