import bz2
import csv
import gzip
import io
import json
import lzma
import warnings
from contextlib import contextmanager
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fasthugs.lm import FasthugsError, FasthugsWarning, fix_html, read_documents
from fasthugs.text.reading import files
from fasthugs.text.reading.documents import MAX_DOCUMENT_CHARS

DOCS = [
    "Café, crème; “brûlée” costs €5, à côté de l’hôtel où j’ai dîné.",
    "null",
    "NA",
    'She said "no"\nand left.',
    "007",
    "=SUM(A1) is\ttext, too",
]
LINES = [doc for doc in DOCS if "\n" not in doc]


def read(name, content, *args, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_documents(name, *args, **options))


def table(separator=",", header=("id", "text"), docs=DOCS):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows([header, *enumerate(docs)])
    return text.getvalue()


TEXT_FORMATS = {
    "a.txt": ("\n".join(LINES), LINES),
    "a.md": ("\n\n".join(LINES), LINES),
    "a.csv": (table(), DOCS),
    "A.TSV": (table("\t"), DOCS),
    "a.jsonl": ("\n\n".join(json.dumps({"id": 1, "text": doc}, ensure_ascii=False) for doc in DOCS), DOCS),
    "a.json": (json.dumps([{"id": 1, "text": doc} for doc in DOCS], ensure_ascii=False, indent=1), DOCS),
    "lines.json": ("\n".join(json.dumps({"text": doc}, ensure_ascii=False) for doc in DOCS), DOCS),
}


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_encodings_and_line_ends_give_the_same_documents(name):
    content, docs = TEXT_FORMATS[name]
    for newline in ("\n", "\r\n", "\r"):
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32"):
            assert read(name, content.replace("\n", newline).encode(encoding)) == docs
    for encoding in ("cp1252", "utf-16-le", "utf-16-be"):
        assert read(name, content.encode(encoding), encoding=encoding) == docs
    assert read(name, content.encode("utf-16-le")) == read(name, content.encode("utf-16-be")) == docs


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_files_and_their_truncation(suffix):
    compress = {
        "gz": gzip.compress,
        "bz2": bz2.compress,
        "xz": lzma.compress,
        "zst": lambda b: pa.compress(b, "zstd", asbytes=True),
    }[suffix]
    for name, (content, docs) in TEXT_FORMATS.items():
        assert read(f"{name}.{suffix}", compress(content.encode())) == docs
    with pytest.raises(FasthugsError, match="Could not read"):
        read(f"cut.txt.{suffix}", compress(" ".join(map(str, range(9999))).encode())[:-40])


def test_json_with_escapes_is_read_once_and_without_them_a_late_accent_is_still_sampled(monkeypatch):
    late, opened, passes = "Le café était déjà fermé, et l’élève est rentré à pied.", files.open_bytes, []
    plain = json.dumps({"text": "The shop was closed, and so the pupil walked home through the forest."}) + "\n"
    in_cp1252 = (20_000 * plain + json.dumps({"text": late}, ensure_ascii=False)).encode("cp1252")
    Path("late.jsonl").write_bytes(in_cp1252)
    assert late.encode("cp1252") in files._sample(Path("late.jsonl"))

    @contextmanager
    def counted(path):
        with opened(path) as file:
            yield file
            passes.append(file.tell())

    escaped = (20_000 * (json.dumps({"text": late}) + "\n")).encode()
    assert set(read("escaped.jsonl", escaped)) == {late}
    monkeypatch.setattr(files, "open_bytes", counted)
    assert files._sample(Path("escaped.jsonl")) and passes[0] < len(escaped) / 5


def test_a_late_accent_and_another_script_are_not_garbled():
    late = "Le café était déjà fermé, et l’élève est rentré à pied."
    english = "The shop was closed, and so the pupil walked home through the forest.\n" * 30_000
    assert read("a.txt", (english + late).encode("cp1252"))[-1] == late
    russian = ["Съешь же ещё этих мягких французских булок, да выпей чаю.", "Сегодня мы читали книги в библиотеке."] * 5
    assert read("b.txt", "\n".join(russian).encode("cp1251")) == russian


@pytest.mark.parametrize(
    "content",
    [
        table(";"),
        table("\t"),
        table("|"),
        "sep=;\n" + table(";"),
        table(header=("ID", " Text ")),
        table().replace("\n1,", "\n,\n\n1,"),
        table(docs=DOCS[:2]) + table(docs=DOCS[2:]),
    ],
)
def test_tables_as_people_save_them(content):
    assert read("a.csv", content) == read("a.csv", content, "text") == DOCS


@pytest.mark.parametrize("title", ["Export of 2024\n\n", "Export;\n;\n", "Text\n", "Notes, by the team\nSecond line\n"])
def test_a_title_above_the_header_is_passed_over_aloud(title):
    with pytest.warns(FasthugsWarning, match="above the table"):
        assert read("a.csv", title + table(";")) == DOCS


def test_one_column_keeps_unquoted_commas_and_quotes():
    assert read("a.csv", 'text\nHello, world\n"Hi" she said\nOne, two\n"a, b"') == [
        "Hello, world",
        '"Hi" she said',
        "One, two",
        "a, b",
    ]
    assert read("a.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"open\n3\tplain') == ['"Hi" she said', '"open', "plain"]


def test_a_table_without_a_header_keeps_its_first_row():
    docs = ["The first sentence is here.", "And the second one follows it."]
    assert read("a.csv", f"1,{docs[0]}\n2,{docs[1]}") == read("b.csv", "\n".join(docs)) == docs


@given(st.lists(st.text('ab ,;"\n\t|é', min_size=1).filter(str.strip), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_whatever_csv_writes_is_read_back(docs, separator):
    assert read("a.csv", table(separator, docs=docs)) == docs


def test_large_cells_and_long_arrays():
    large = "word " * 1_000_000
    assert read("a.csv", table(docs=[large, "b\n" * 3000, "c"])) == [large, "b\n" * 3000, "c"]
    assert csv.field_size_limit() == 131072
    docs = [f"document é {i}" for i in range(100_000)] + [large]
    assert read("a.json", json.dumps([{"n": 1.5, "ok": True, "text": doc} for doc in docs])) == docs


def test_a_document_beyond_the_limit_is_refused():
    with pytest.raises(FasthugsError, match="line 2 holds a document of more than"):
        read("a.txt", "short\n" + "x" * (MAX_DOCUMENT_CHARS + 5))


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.jsonl", b'{"text": "one"}\n\n{"text": "cut\n{"text": "two"}'),
        ("a.jsonl", b'{"text": "one"}\n\n{"txt": "x"}\n{"text": "two"}'),
        ("a.jsonl", b'{"text": "one"}\n\n{"text": {"a": 1}}\n{"text": "two"}'),
        ("a.jsonl", b'{"text": "one"}\n\n{"text": "\\ud83d"}\n{"text": "two"}'),
        ("a.csv", b"id,text\n1,one\n2,too,many\n3,two"),
        ("a.csv", b"id,text\n1,one\n2\n3,two"),
        ("a.csv", b'id,text\n1,one\n2,"open\n3,two'),
        ("a.jsonl", b'{"text": "one"}\n\n{"text": "x", "y": ' + b"[" * 5000 + b"]" * 5000 + b'}\n{"text": "two"}'),
        ("a.jsonl", b'{"text": "one"}\n\n{"text": "x", "y": ' + b"9" * 5000 + b'}\n{"text": "two"}'),
        ("a.jsonl", b'{"text": "one"}\n\n{"text": [5, ' + b"9" * 30 + b']}\n{"text": "two"}'),
    ],
    ids=lambda value: str(value[:45]),
)
def test_a_broken_record_is_named_or_counted(name, content):
    with pytest.raises(FasthugsError, match=f"{name}, line 3: .*skip_broken"):
        read(name, content)
    with pytest.warns(FasthugsWarning, match="Skipped 1 broken"):
        assert read(name, content, skip_broken=True) == ["one", "two"]


def test_a_stray_byte_is_named_by_its_line():
    content = b"\xef\xbb\xbfone\n\nbad \xff byte\ntwo"
    with pytest.raises(FasthugsError, match="a.txt, line 3"):
        read("a.txt", content)
    with pytest.raises(FasthugsError, match="a.txt, line 3: .*skip_broken"):
        read("a.txt", content, encoding="utf-8")
    with pytest.warns(FasthugsWarning, match="Skipped 1 broken"):
        assert read("a.txt", content, encoding="utf-8", skip_broken=True) == ["one", "two"]


@pytest.mark.parametrize(
    "text, encoding",
    [
        (
            "Včera večer jsme šli přes řeku do města, kde se na náměstí konal trh. Prodavači nabízeli ovoce, "
            "děti si hrály před školou a jejich rodiče seděli v kavárně. Potom začalo pršet, a tak jsme šli domů.",
            "cp1250",
        ),
        (
            "Sabah erkenden kalktık, çayımızı içtik ve güneş doğarken dağa doğru yürüdük. Öğleden sonra köye vardık ve "
            "yaşlı bir adam bize yolu gösterdi. Akşam olunca arkadaşlarımızla birlikte şehre geri döndük.",
            "cp1254",
        ),
        ("今日は天気がとても良いので、友達と公園へ散歩に行きました。", "shift_jis"),
    ],
)
def test_other_code_pages_are_recognized(text, encoding):
    assert read("a.txt", text.encode(encoding)) == [text]


def test_compression_is_told_by_content_and_damage_gets_a_sentence():
    text = " ".join(map(str, range(9999))).encode()
    assert read("unpacked.txt.gz", b"one") == read("packed.txt", gzip.compress(b"one")) == ["one"]
    assert read("a.txt.zst", b"\x50\x2a\x4d\x18\0\0\0\0" + pa.compress(b"one", "zstd", asbytes=True)) == ["one"]
    for packed in (
        gzip.compress(text),
        bz2.compress(text),
        lzma.compress(text),
        pa.compress(text, "zstd", asbytes=True),
    ):
        with pytest.raises(FasthugsError, match="Could not read"):
            read("a.txt", packed[:10] + b"\xff" * 50 + packed[60:])


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl", "a.bin", "a.parquet", "a.xlsx", "a.arrow"])
def test_a_binary_file_is_refused(name):
    with pytest.raises(FasthugsError, match="binary|Could not read"):
        read(name, b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 20)


def test_columns_are_listed_when_in_doubt():
    content = "question,answer\nWhy is the sky blue?,Air scatters blue light."
    with pytest.raises(FasthugsError, match="'question', 'answer'"):
        read("a.csv", content)
    with pytest.raises(FasthugsError, match="no column 'anser'.*did you mean 'answer'"):
        read("a.csv", content, "anser")
    assert read("a.csv", content, ("Question", "answer")) == [("Why is the sky blue?", "Air scatters blue light.")]


def test_columnar_sources():
    frame = pd.DataFrame({"id": range(len(DOCS)), "Text": DOCS})
    dataset = datasets.Dataset.from_pandas(frame)
    frame.to_parquet("a.parquet")
    frame.to_feather("a.arrow")
    dataset.save_to_disk("saved")
    Path("b.parquet.gz").write_bytes(gzip.compress(Path("a.parquet").read_bytes()))
    sources = [frame, frame["Text"], dataset, dataset.to_iterable_dataset(), pa.table(frame), iter(DOCS)]
    for source in [*sources, "a.parquet", "b.parquet.gz", "a.arrow", "saved"]:
        assert list(read_documents(source)) == DOCS
    with pytest.warns(FasthugsWarning, match="2 record"):
        assert list(read_documents(pd.DataFrame({"text": ["a", None, " "]}))) == ["a"]


def test_excel_reads_every_sheet_with_the_column():
    book = openpyxl.Workbook()
    for row in [["Report"], [], ["id", "Text"], [1, DOCS[0]], [], [2, 1984]]:
        book.active.append(row)
    book.create_sheet("notes").append(["These are the notes of the team."])
    more = book.create_sheet("more")
    more["B2"], more["B3"] = "text", DOCS[3]
    book.save("a.xlsx")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(read_documents("a.xlsx")) == [DOCS[0], "1984", DOCS[3]]
    assert any("'notes'" in str(warning.message) for warning in caught)


def test_folders_globs_and_lists():
    for name in ["c/b.txt", "c/sub/a.TXT", "c/.hidden.txt", "c/.ipynb_checkpoints/b.txt", "c/[1].txt"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    assert list(read_documents("c")) == ["c/[1].txt", "c/b.txt", "c/sub/a.TXT"]
    assert list(read_documents(["c/b*.txt", Path("c/sub"), "c/[1].txt"])) == ["c/b.txt", "c/sub/a.TXT", "c/[1].txt"]
    Path("c/photo.png").write_bytes(b"\0")
    with pytest.warns(FasthugsWarning, match="photo.png"):
        assert len(list(read_documents("c"))) == 3
    with pytest.raises(FileNotFoundError, match="gone.txt"):
        list(read_documents(["c/b.txt", "gone.txt"]))


def test_rules_clean_and_drop():
    with pytest.warns(FasthugsWarning, match="1 record"):
        rules = [fix_html, lambda text: None if "spam" in text else text]
        assert list(read_documents(["fish<br />chips", "spam"], rules=rules)) == ["fish\nchips"]


def test_an_error_in_a_rule_is_not_blamed_on_the_file():
    with pytest.raises(KeyError, match="one"):
        read("a.txt", "one", rules={}.__getitem__)


def test_a_path_among_texts_is_no_text():
    with pytest.raises(FasthugsError, match="item 2: the path a.txt stands where a text should be"):
        list(read_documents(["Some text", Path("a.txt")]))


def test_records_may_spell_a_key_in_two_ways():
    assert list(read_documents([{"text": "one"}, {"Text": "two"}])) == ["one", "two"]


@pytest.mark.parametrize(
    "name, content, expected",
    [
        (
            "a.csv",
            "type,message\ntext,Hello there my friend\nimage,Look at this one",
            ["Hello there my friend", "Look at this one"],
        ),
        (
            "a.csv",
            "document,transcript\n0.pdf,The first page is here\n1.pdf,And one more page",
            ["The first page is here", "And one more page"],
        ),
        (
            "a.csv",
            "review\nGreat, it works well\nBad, it broke at once",
            ["Great, it works well", "Bad, it broke at once"],
        ),
        ("a.tsv", 'id\ttext\n1\t"open\n2\tplain\n3\tclosed"', ['"open', "plain", 'closed"']),
        ("a.json", '{"body": "The article", "authors": [{"name": "A B"}]}', ["The article"]),
        ("a.json", '{"data": ["one", "two"]}', ["one", "two"]),
        ("a.jsonl", '[\n{"text": "one"},\n{"text": "two"}\n]', ["one", "two"]),
        ("a.txt", "a stray NUL\0\n" + "is no sign of UTF-16\n" * 9, ["a stray NUL\0", *["is no sign of UTF-16"] * 9]),
    ],
)
def test_look_alikes_are_not_taken_for_the_text(name, content, expected):
    assert read(name, content) == expected


def test_a_comma_that_shifts_cells_is_a_broken_record():
    with pytest.raises(FasthugsError, match="line 2"):
        read("a.csv", "id,text,notes\n1,hello there, friend,\n2,fine,")


def test_our_own_output_inside_a_corpus_folder_is_passed_over():
    Path("run").mkdir()
    Path("run/fasthugs-run.json").write_text("{}")
    Path("a.txt").write_text("text")
    assert list(read_documents(".")) == ["text"]
