"Files that are not what they seem, and inputs past every limit."

import io
import json
import tarfile
import textwrap
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fasthugs.errors import FasthugsError, FasthugsWarning
from fasthugs.jobs.classify.labels import Labels, read_examples
from fasthugs.jobs.classify.options import ClassifierOptions
from fasthugs.text.reading.sources import read_documents

A, B, C = TEXTS = ["The tide came in at noon.", "Nobody had moved the boats.", "By evening two were gone."]
FRAME = pd.DataFrame({"id": [1, 2, 3], "text": TEXTS, "label": ["x", "y", "x"]})


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(source, *args, **options):
    return list(read_documents(source, *args, **options))


def labels(source, **keywords):
    options = ClassifierOptions(**keywords)
    examples = read_examples(source, options)
    found = Labels.of(examples, options)
    return found.decode(found.encode(examples))


def with_labels(*cells):
    return [{"text": A, "label": cell} for cell in cells]


def test_json_lines_named_as_a_table_and_a_lone_column_named_as_text_on_request():
    assert read(saved("a.csv", FRAME.to_json(orient="records", lines=True))) == TEXTS
    assert read(saved("a.txt", 'text\n"Yes, at noon."\nNo')) == ["text", '"Yes, at noon."', "No"]
    assert read("a.txt", file_format="csv") == ["Yes, at noon.", "No"]


@pytest.mark.parametrize("name", ["a.txt", "a.dat"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "content",
    [
        FRAME.to_json(orient="records", lines=True),
        FRAME.to_json(orient="records", indent=2),
        FRAME.to_csv(),
        FRAME.to_csv(sep="\t", index=False),
    ],
    ids=["jsonl", "json", "csv", "tsv"],
)
def test_records_under_the_name_of_a_text_file(name, encoding, content):
    assert read(saved(name, content.encode(encoding))) == TEXTS
    assert labels(name) == ["x", "y", "x"]


def test_a_text_file_with_a_title_or_without_a_header_can_be_a_table():
    with pytest.warns(FasthugsWarning, match="above the table"):
        assert read(saved("a.txt", "Harbour report\n\n" + FRAME.to_csv(sep="\t"))) == TEXTS
    assert read(saved("a.txt", FRAME.to_csv(sep="\t", header=False)), 2) == TEXTS


@pytest.mark.parametrize(
    "content, cause",
    [
        (f"<!DOCTYPE html>\n<html><body>{A}</body></html>", "HTML"),
        (f"<?xml version='1.0'?><doc>{A}</doc>", "XML"),
        ("".join(f"<p>{text}</p>\n" for text in TEXTS), "HTML"),
        ("".join(f"{i}\n00:00:0{i},000 --> 00:00:09,000\n{text}\n\n" for i, text in enumerate(TEXTS)), "subtitles"),
        (f"<div><p>{A}</p><p>{B}</p></div>", "HTML"),
        ("<corpus>\n" + "".join(f'<s id="1">{text}</s>\n' for text in TEXTS) + "</corpus>", "XML"),
        ("".join(f"__label__x {text}\n" for text in TEXTS), "fastText"),
        ("@read1\nACGT\n+\nIIII\n", "FASTQ"),
        ("Anna B-PER\nwent O\nhome O\n\nShe O\nslept O\n", "CoNLL"),
        ("".join(f"{ {'text': text} }\n" for text in TEXTS), "JSON Lines"),
        (FRAME.to_csv(sep="\t", header=False), "a table.*file_format 'csv'"),
        (FRAME.set_axis(["nr", "remark", "kind"], axis=1).to_csv(), "a table.*file_format 'csv'"),
        (">p1\nMALWMRLLPLLALLALWGPDPAAA\nFVNQHLCGSH\n", "FASTA.*file_format 'fasta'"),
        (textwrap.fill(" ".join(TEXTS * 9), 72), "hard-wrapped.*'paragraph'"),
        ("\n\n".join([textwrap.fill(" ".join(TEXTS * 2), 60)] * 5), "hard-wrapped.*'paragraph'"),
    ],
    ids=lambda value: value[:12],
)
def test_doubtful_text_is_read_only_on_request(content, cause):
    saved("c/a.txt", content), saved("c/b.csv", f"id,text\n1,{A}")
    with pytest.raises(FasthugsError, match=f"a.txt looks like .*{cause}.*file_format 'text'"):
        read("c")
    assert read("c", file_format="text") == [*filter(None, content.splitlines()), A]


@pytest.mark.parametrize(
    "lines",
    [
        ["Well, the tide came in.", "Yes, at noon.", "No, at 1,000 feet."],
        ["Mind, body", "Sun, moon", "Salt, pepper"],
        ["\tAn indented line", "\tand another", "\tand a third"],
        ["> Are you coming?", "Yes", "> When?", "Soon"],
        [">me", "A" * 30, A],
        ["| text | label |", "|---|---|", "| a b | c |"],
        ['<p align="center"><img src="a.png"></p>', *TEXTS],
        ['{"a": 1} is a dict', *TEXTS],
        [">hello", "YES", ">and then", "OK"],
        ["text", "image", "sound"],
        [f"\x1b[1m{text}\x1b[0m" for text in TEXTS * 9],
        ["[1] A footnote", "{braces} and <angles>", '"Quoted", she said'],
        ["<!-- a comment -->" * 500],
        ["<s> the tide came in </s>"] * 5,
        ["the tide came in at noon and nobody had moved the boats"] * 20,
        [f"{A} {B}"] * 20,
    ],
)
def test_plain_lines_raise_no_doubt(lines):
    assert read(saved("a.txt", "\n".join(lines))) == lines


def test_sequences_and_wikipedia_articles_lose_their_wrapping():
    assert read(saved("a.fa", ">p1 first\nMALWMRLL\nPLLALL\n\n>p2\nGIVEQ\n")) == ["MALWMRLLPLLALL", "GIVEQ"]
    saved(
        "c/AB/wiki_07", f'<doc id="7" url="x" title="T">\n{A}\n{B}\n</doc>\n<doc id="8" url="y" title="U">\n{C}\n</doc>'
    )
    assert read("c") == TEXTS and read("c", unit="paragraph") == [f"{A}\n{B}", C]


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl.gz", "a.json", "a.parquet", "a.xlsx"])
def test_what_is_never_text_is_refused_under_any_name(name):
    causes = {"version https://git-lfs.github.com/spec/v1\nsize 9\n": "git lfs pull", r"{\rtf1\ansi Hello}": "RTF"}
    if name != "a.txt":
        causes["<!doctype html><title>Sign in</title>"] = "HTML"
    for content, cause in causes.items():
        with pytest.raises(FasthugsError, match=cause):
            read(saved(name, content))


def test_an_archive_is_to_be_unpacked():
    saved("a.txt", A)
    with zipfile.ZipFile("a.zip", "w") as zipped, tarfile.open("a.tar.gz", "w:gz") as tarred:
        zipped.write("a.txt"), tarred.add("a.txt")
    for name in ("a.zip", "a.tar.gz"):
        with pytest.raises(FasthugsError, match="archive.*unpack"):
            read(name, encoding="utf-8")


def test_paperwork_is_left_out_of_folders_and_patterns():
    for name in ["README.md", "readme_en.txt", "LICENSE", "sub/Licence.TXT", "CITATION.cff", "dataset_infos.json"]:
        saved(f"c/{name}", "About the data")
    saved("c/authors.txt", A), saved("c/license_017.txt", B), saved("c/readme.csv", f"text\n{C}")
    for source, count in [("c", 6), ("c/*.*", 4)]:
        with pytest.warns(FasthugsWarning, match=f"{count} file.s. about the data"):
            assert read(source) == TEXTS
    assert read("c/README.md") == read("c/sub") == ["About the data"]


@pytest.mark.parametrize(
    "content",
    [
        f'id,text\n1,"{A}\n2,{B}\n3,A screen of 15"\n',
        f'text;label\n"{A};x\n{B};y\nA screen of 15";x\n{C};y\n',
        f'id,text,label\n1,"{A},x\n2,{B},\n3,A screen of 15",y\n',
        f'title,text\nFirst,"{A}\nSecond,{B}\nThird,A screen of 15"\nFourth,{C}\n',
    ],
)
def test_rows_between_stray_quotes_are_named(content):
    with pytest.raises(FasthugsError, match="line 2: a quote joins 3 lines.*quotes 'yes'.*'no'"):
        read(saved("a.csv", content))
    assert read("a.csv", quotes=False)[:3] == [f'"{A}', B, 'A screen of 15"']
    assert read("a.csv", quotes=True)[0].count("\n") == 2


def test_commas_and_line_breaks_in_a_cell_are_no_rows():
    texts = ["tide,boats\nand more", "Dear Ann,\nyes, 1,000\n2,000 even", "潮水,涨了\n船,走了\n是,的", "f(a,b)\ng(c,d)"]
    for columns in (["text", "label"], ["id", "text"], ["id", "text", "label"]):
        pd.DataFrame({"id": range(100, 104), "text": texts, "label": list("xyxy")})[columns].to_csv(
            "a.csv", index=False
        )
        assert read("a.csv") == texts


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    "row",
    [
        ["Total", "3 boats", "x"],
        [None, "Grand total:", 2],
        [4, "Total", 2],
        [4, "12 reviews", "Total"],
        [None, "Summe", "sum"],
    ],
)
def test_a_row_is_a_record_whatever_it_says(row, suffix):
    frame = pd.DataFrame([[1, "Total", "x"], [2, B, "y"], [3, C, "x"], row], columns=FRAME.columns, dtype=object)
    (frame.to_csv if suffix == "csv" else frame.to_excel)(f"a.{suffix}", index=False)
    assert read(f"a.{suffix}") == ["Total", B, C, row[1]]
    assert labels(f"a.{suffix}") == ["x", "y", "x", str(row[2])]


@pytest.mark.parametrize("column", [0, "0"])
def test_a_position_is_not_a_name_in_the_first_row(column):
    assert read(saved("a.csv", "CCO,0\nCCN,1\n"), column) == ["CCO", "CCN"]
    assert labels(saved("a.csv", "CCO,2,1\nCCN,5,0\n"), text_col=column, label_col="2") == ["1", "0"]


def test_numbers_in_a_header_are_still_names():
    assert read(saved("a.csv", pd.Series(TEXTS).to_csv()), "0") == TEXTS
    assert read("a.csv", 0) == ["0", "1", "2"]
    assert read(saved("a.csv", f"id,2024\n1,{A}"), 2024) == [A]


@pytest.mark.parametrize("mark", ["NA", "N/A", "n/a", "NaN", "NULL", "<NA>", "\\N", "#N/A", "#DIV/0!", "#NAME?"])
def test_a_missing_value_is_no_class(mark):
    with pytest.raises(FasthugsError, match="item 2: .*missing.*skip_broken"):
        labels(with_labels("x", mark, "y"))
    with pytest.warns(FasthugsWarning, match="Skipped 1 broken"):
        assert labels(with_labels("x", mark, "y"), skip_broken=True) == ["x", "y"]


def test_a_class_may_be_called_na_on_purpose():
    assert labels(with_labels("EU", "NA"), label_kind="class") == ["EU", "NA"]
    assert labels(with_labels("+", "-", "none")) == ["+", "-", "none"]


def test_a_spreadsheet_error_is_no_text():
    with pytest.warns(FasthugsWarning, match="1 record.s. with no text"):
        assert read(saved("a.csv", f"id,text\n1,#REF!\n2,{A}")) == [A]


@pytest.mark.parametrize(
    "cells, notice",
    [
        (["x", "y", "?"], "item 3: .* a missing value"),
        (["0", "1", "about 1"], "item 3: .* among numbers"),
        (["0", "1", "1.00"], "item 3: .* another spelling of '1'"),
        (["Heart", "heart."], "item 2: .* another spelling of 'Heart'"),
        (["[0, 10]", "[10, 20]"], "item 1: .*a list; give label_kind 'multi'"),
        (["a|b", "a"], "item 1: .*label_sep '|'"),
        (["0", "1", "9" * 5000], "among numbers"),
        (["250.00", "401.9", "428.1"] * 4, "classes or amounts"),
        (list(map(str, range(18, 48))) * 2, "classes or amounts"),
        (list(map(str, range(30))), "classes or amounts"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_odd_class_needs_label_kind(cells, notice):
    with pytest.raises(FasthugsError, match=f"({notice}).*label_kind 'class'"):
        labels(with_labels(*cells))
    assert labels(with_labels(*cells), label_kind="class") == cells


def test_numbers_that_show_their_kind_need_no_option():
    assert labels(with_labels("0,5", "\u22122")) == [0.5, -2]
    assert labels(with_labels(*list(range(77)) * 2)) == list(map(str, range(77))) * 2


@pytest.mark.parametrize("options", [{}, {"label_kind": "multi"}, {"label_sep": ","}])
@pytest.mark.parametrize(
    "printed", [str, json.dumps, lambda names: str(np.array(names)), lambda names: str([*np.array(names)])]
)
def test_a_printed_list_of_labels_is_a_list(printed, options):
    lists = [["o'clock", "sea, air"], [], ["sea, air"]]
    pd.DataFrame({"text": TEXTS, "label": list(map(printed, lists))}).to_csv("a.csv", index=False)
    assert labels("a.csv", **options) == lists


def test_numbers_with_both_separators_are_plain():
    assert labels(with_labels("1,234.5", "1.234,5", "1 234,5"), label_kind="number") == [1234.5] * 3


@pytest.mark.parametrize("text", ["Anna went home early", ["Anna", "went", "home", "early"]])
@pytest.mark.parametrize("tags", [["B-PER", "O", "O", "O"], [1, 0, 0, 0], ["NOUN", "VERB", "ADV", "ADV"]])
def test_a_tag_for_each_word_is_no_multi_label_task(text, tags):
    with pytest.raises(FasthugsError, match="has a tag for each word"):
        labels([{"words": text, "label": tags}] * 3)
    with pytest.raises(FasthugsError, match="has a tag for each word"):
        labels([{"id": "s1", "words": text, "label": tags}] * 3)


def test_a_vector_of_flags_is_no_list_of_names():
    records = with_labels([0, 1, 0], [1, 0, 0])
    with pytest.raises(FasthugsError, match="item 1 has a list of 0 and 1"):
        labels(records)
    assert labels(records, label_col=["label.0", "label.1", "label.2"]) == [["label.1"], ["label.0"]]


def test_ten_thousand_classes_are_one_number_an_example():
    options = ClassifierOptions()
    examples = read_examples(with_labels(*(f"c{i:05}" for i in range(10_000))), options)
    answers = Labels.of(examples, options).encode(examples)
    assert answers.tolist() == list(range(10_000)) and answers.nbytes == 80_000


def test_tags_in_one_cell_are_no_class_and_can_be_asked_for_as_labels():
    with pytest.raises(FasthugsError, match="a tag for each word"):
        labels(with_labels("O B-X O O O B-Y", "O O O O O O"))
    assert labels(with_labels(["O", "B-X", "O"], ["O", "O"]), label_kind="multi") == [["B-X", "O"], ["O"]]


@pytest.mark.parametrize("text_col", ["label", "Label", 2, ("text", "label")])
def test_the_text_is_not_its_own_label(text_col):
    for source in (FRAME, saved("a.csv", FRAME.to_csv(index=False))):
        with pytest.raises(FasthugsError, match="text_col and label_col both mean"):
            labels(source, text_col=text_col)


@pytest.mark.parametrize("damage", [lambda xml: xml[: len(xml) // 2], lambda xml: b"<a/>", lambda xml: None])
@pytest.mark.parametrize("part", ["xl/worksheets/sheet1.xml", "xl/workbook.xml", "[Content_Types].xml"])
def test_a_damaged_workbook_gets_a_sentence(part, damage):
    FRAME.to_excel(whole := io.BytesIO())
    with zipfile.ZipFile(whole) as book, zipfile.ZipFile("a.xlsx", "w") as damaged:
        for name in book.namelist():
            if (content := damage(book.read(name)) if name == part else book.read(name)) is not None:
                damaged.writestr(name, content)
    with pytest.raises(FasthugsError, match="Could not read a.xlsx|no labelled text"):
        labels("a.xlsx")


@pytest.mark.parametrize("column", ["9" * 5000, 10**5000, -(10**30), "²", 1.5, -1, "a." * 5000], ids=type)
def test_an_absurd_column_gets_a_short_sentence(column):
    for source in (FRAME, saved("a.csv", FRAME.to_csv())):
        for keyword in ("text_col", "label_col"):
            with pytest.raises(FasthugsError, match=keyword) as caught:
                labels(source, **{keyword: column})
            assert len(str(caught.value)) < 300


def test_huge_integers_get_a_sentence():
    for source in ([10**5000], with_labels(10**5000), saved("a.json", json.dumps(["N"]).replace('"N"', "9" * 5000))):
        with pytest.raises(FasthugsError, match="thousands of digits"):
            labels(source) if isinstance(source[0], dict) else read(source)
    with pytest.raises(FasthugsError, match="no plain number"):
        labels(with_labels("9" * 5000), label_kind="number")


@pytest.mark.parametrize("name", ["x" * 300 + ".txt", "é" * 200, "d/" * 3000, "a\0.txt", "~no-such-user/a"], ids=len)
def test_an_impossible_file_name_gets_a_sentence(name):
    with pytest.raises(FasthugsError, match="check the path") as caught:
        read(name)
    assert len(str(caught.value)) < 300
