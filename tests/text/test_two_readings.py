"Sources that could be read in two ways, and records that must not be lost."

import json
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest

from fasthugs.cli.main import parse
from fasthugs.errors import FasthugsError, FasthugsWarning
from fasthugs.jobs.classify.labels import read_examples
from fasthugs.jobs.classify.options import ClassifierOptions
from fasthugs.text.options import ReadOptions
from fasthugs.text.reading.documents import ReadingLog
from fasthugs.text.reading.sources import read_documents, read_source
from fasthugs.text.storage.cache import cached_store
from fasthugs.text.storage.preparing import prepare
from fasthugs.text.vocabulary.vocab import Vocab
from tests.text.test_misread_files import TEXTS, A, B, C, read, saved


@pytest.mark.parametrize("stray", [b"\x92", b"\xed\xa0\xbd\xed\xb8\x80"])
@pytest.mark.parametrize("at", [0, 70])
@pytest.mark.parametrize("line", ["La marée était déjà haute.", "潮水在中午涨了。", "The boats weren’t moved at all."])
def test_a_stray_byte_spoils_only_its_own_line(line, at, stray):
    lines = [line.encode()] * 99
    saved("a.txt", b"\n".join([*lines[:at], b"one " + stray, *lines[at:]]))
    with pytest.raises(FasthugsError, match=f"a.txt, line {at + 1}: it has bytes"):
        read("a.txt")
    with pytest.warns(FasthugsWarning, match="Skipped 1 broken"):
        assert read("a.txt", skip_broken=True) == [line] * 99


def test_an_encoding_in_doubt_is_refused_even_if_broken_records_may_be_skipped():
    saved("a.txt", "Ann\nZoë\n".encode("cp1252"))
    with pytest.raises(FasthugsError, match="a.txt, line 2 is not UTF-8.*give encoding"):
        read("a.txt", skip_broken=True)
    assert read("a.txt", encoding="cp1252") == ["Ann", "Zoë"]


@pytest.mark.parametrize(
    "first, rest, is_header",
    [
        ("review", "{text}", True),
        ("Review Text", "{text}", True),
        ("user_comment", "{text}", True),
        ("Customer opinion,Sentiment", "{text},{label}", True),
        ("Great post", "{text}", None),
        ("Bewertung,Klasse", "{text},{label}", True),
        ("Nr,What did you think of it?", "{n},{text}", True),
        ("Very nice,x", "{text},{label}", False),
        ("Nice,x", "{text},{label}", False),
        ("7,Nice", "{n},{text}", False),
        ("a7,Nice", "b{n},{text}", False),
        ("Timestamp,What did you think of it?", "2021/03/0{n} 10:00 AM,{text}", True),
        ("Name,What did you think of the course?", "Ann{label},{text}", None),
        ("question,Where is the station?", "request,{text}", None),
        ("Very nice", "{text}", None),
        ("Nice", "{text}", None),
        ("Very nice,z", "{text},{label}", None),
        ("Review,x", "{text},{label}", None),
    ],
)
def test_the_first_row_is_a_header_a_record_or_a_question(first, rest, is_header):
    rows = [rest.format(n=n, text=text, label="xy"[n % 2]) for n, text in enumerate(TEXTS)]
    saved("a.csv", "\n".join([first, *rows]))
    with_first = [first.split(",")[rest.split(",").index("{text}")], *TEXTS]
    if is_header is None:
        with pytest.raises(FasthugsError, match="line 1 could be the header or the first record; give header"):
            read("a.csv")
    else:
        assert read("a.csv") == (TEXTS if is_header else with_first)
    assert read("a.csv", header=True) == TEXTS and read("a.csv", header="no") == with_first


def test_a_new_value_above_labels_that_all_recur_is_a_name():
    rows = [f"{text},{label}" for text in TEXTS * 5 for label in "xy"]
    assert read(saved("a.csv", "\n".join(["Guest opinion,Overall mood", *rows]))) == [row[:-2] for row in rows]


def test_a_usual_name_does_not_outrank_a_longer_text():
    records = [{"content": "with photo", "review": text} for text in TEXTS]
    with pytest.raises(FasthugsError, match="set text_col to one of 'content', 'review'"):
        read(records)
    assert read([record | {"content": "photo"} for record in records]) == TEXTS
    assert read([{"author": "Ann Lee", "review": f"{A} {B}"}]) == [f"{A} {B}"]
    with pytest.raises(FasthugsError, match="'question', 'reply'"):
        read([{"question": A, "reply": f"{B} {C}" * 9}])


def test_a_sheet_with_texts_under_another_name_is_left_out_only_on_request():
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"text": [A]}).to_excel(book, sheet_name="May")
        pd.DataFrame({"remark": [B, C]}).to_excel(book, sheet_name="June")
    with pytest.raises(FasthugsError, match="'June' of a.xlsx lacks the text column.*text_col"):
        read("a.xlsx")
    with pytest.warns(FasthugsWarning, match="Passed over the sheet 'June'"):
        assert read("a.xlsx", "text") == [A]


def test_a_codebook_is_no_data_and_a_column_that_starts_late_is_not_overlooked():
    with pd.ExcelWriter("a.xlsx") as book:
        pd.DataFrame({"text": TEXTS, "label": "x"}).to_excel(book, sheet_name="data", index=False)
        pd.DataFrame({"label": ["x", "y"], "meaning": [A, B]}).to_excel(book, sheet_name="codes", index=False)
    with pytest.warns(FasthugsWarning, match="Passed over the sheet 'codes'"):
        assert [example.document for example in read_examples("a.xlsx", ClassifierOptions())] == TEXTS
    with pytest.raises(FasthugsError, match="'title', 'body'"):
        read([{"title": A, "body": ""}] * 100 + [{"title": A, "body": B}])


@pytest.mark.parametrize("name", ["README_data.md", "README.ko.md", "LICENSE-CODE", "run.log", "a.txt.bak", "a.txt~"])
def test_what_lies_about_in_a_folder_neither_stops_the_reading_nor_joins_the_corpus(name):
    saved("c/a.txt", A), saved(f"c/{name}", B)
    with pytest.warns(FasthugsWarning, match="Passed over 1 file"):
        assert read("c") == [A]


@pytest.mark.parametrize("line", ["2021-03-01 10:00:1{},100 INFO the pump is on", "潮水在中午涨了{},两条船不见了"])
def test_a_comma_in_each_line_makes_no_table(line):
    lines = [line.format(n) for n in range(9)]
    assert read(saved("a.txt", "\n".join(lines))) == lines


def test_words_are_texts_although_files_have_their_names():
    saved("cat", A), saved("dog", B), saved("hens/a.txt", C)
    assert read(["cat", "dog"]) == ["cat", "dog"]
    assert read(["./cat", "dog"]) == read([Path("cat"), Path("dog")]) == [A, B]
    with pytest.raises(FasthugsError, match="could be a text or a folder; write 'hens/'"):
        read(["hens"])
    assert read(["hens/"]) == [C]


def test_files_are_data_unless_they_have_the_very_name_of_paperwork():
    names = [
        "changelog_boats.txt",
        "datasheet_pump.txt",
        "license_holders.txt",
        "readme_first_chapter.txt",
        "terms.txt",
    ]
    for name in names:
        saved(f"c/{name}", name)
    assert read("c") == read("c/*") == names


def test_text_of_an_unknown_type_in_a_folder_is_not_passed_over():
    saved("c/a.txt", A), saved("c/make.py", "print(1)"), saved("c/part-0001", B)
    with pytest.raises(FasthugsError, match=r"part-0001 holds text.*'c/\*' to read it"):
        read("c")
    assert read("c/**/*.txt") == [A]


def test_a_prepared_store_in_a_folder_is_named_but_the_cache_is_skipped(tok):
    saved("c/a.txt", A)
    cached_store("c", Vocab.of(tok), ReadOptions(), "c/cache")
    assert read("c") == [A]
    prepare([B], tok, "c/stores/boats")
    with pytest.raises(FasthugsError, match="token store c/stores/boats.*by name"):
        read("c")


def test_each_way_to_read_a_file_has_its_own_store(tok):
    saved("a.txt", f'text\n"{A}"\n{B}')
    ways = [
        {},
        {"file_format": "csv"},
        {"file_format": "csv", "header": False},
        {"file_format": "csv", "quotes": False},
    ]
    stores = [cached_store("a.txt", Vocab.of(tok), ReadOptions(**way), "cache") for way in ways]
    assert len({store.path for store in stores}) == 4 and list(map(len, stores)) == [3, 2, 3, 2]


def test_the_options_that_decide_are_flags():
    flags = "a.txt --model m --out o --file-format csv --header no --quotes yes".split()
    settings = parse("prepare", flags)
    options = ReadOptions(**{name: settings[name] for name in ("file_format", "header", "quotes")})
    assert options == ReadOptions(file_format="csv", header=False, quotes=True)


def lined_up(source, **options):
    return list(read_source(source, ReadingLog(ReadOptions(**options), keeps_empty=True)))


@pytest.mark.parametrize("columns", [["text"], ["text", "note"]])
@pytest.mark.parametrize("suffix", ["csv", "xlsx", "jsonl", "parquet"])
def test_empty_records_keep_their_rows_for_predictions(suffix, columns):
    frame = pd.DataFrame({"text": [None, A, None, "", B], "note": None})[columns]
    if suffix == "jsonl":
        frame.to_json("a.jsonl", orient="records", lines=True)
    else:
        getattr(frame, "to_excel" if suffix == "xlsx" else f"to_{suffix}")(f"a.{suffix}", index=False)
    assert lined_up(f"a.{suffix}") == ["", A, "", "", B]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", f"{A}\n\n{B}\n"),
        ("a.csv", f"text\n{A}\n\n{B}\n"),
        ("a.csv", f"text\r\r\n{A}\r\r\n\r\r\n{B}\r\r\n"),
        ("a.csv", f"id,text\n1,{A}\n2,too,many\n3,{B}\n\n"),
        ("a.csv", f'id,text\n1,{A}\n2,"open\n3,{B}\n'),
        ("a.jsonl", "\n".join([json.dumps({"text": A}), "{cut", json.dumps({"text": B})])),
        ("a.json", json.dumps([{"text": A}, {"other": 1}, {"text": B}])),
    ],
)
@pytest.mark.filterwarnings("ignore:Skipped 1 broken")
def test_blank_lines_and_skipped_records_keep_theirs_too(name, content):
    assert lined_up(saved(name, content), skip_broken=True) == [A, "", B]


@pytest.mark.filterwarnings("ignore:Skipped 1 broken")
def test_a_skipped_pair_is_an_empty_pair():
    assert lined_up([{"q": A}, {"q": A, "a": B}], text_col=("q", "a"), skip_broken=True) == [("", ""), (A, B)]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.json"])
def test_a_large_file_is_streamed(name):
    text = " ".join(TEXTS * 12)
    record = json.dumps({"text": text})
    first, line, last = {
        "a.txt": ("", f"{text}\n", ""),
        "a.csv": ("id,text\n", f"1,{text}\n", ""),
        "a.jsonl": ("", f"{record}\n", ""),
        "a.json": (f"[{record}", f",{record}", "]"),
    }[name]
    size = Path(saved(name, first + line * 30_000 + last)).stat().st_size
    next(read_documents(name))  # which loads what the readers need
    tracemalloc.start()
    try:
        assert sum(document == text for document in read_documents(name)) >= 30_000
        assert tracemalloc.get_traced_memory()[1] < size / 3
    finally:
        tracemalloc.stop()
