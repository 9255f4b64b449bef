"Against moto's S3 server, which these tests start on the loopback address."

import gzip
import json
import os
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pandas as pd
import pytest
from helpers import LABELLED, TEXTS, UNSEEN, original_rows

from fasthugs.cli.main import main
from fasthugs.lm import FasthugsError, MLMDataLoaders, prepare, read_documents
from fasthugs.text.reading import remote

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]
SECRET = "the-secret-access-key"


class Server:
    port = 0

    def start(self):
        from moto.server import ThreadedMotoServer

        self.own = ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self.own.start()
        self.port = self.own.get_host_and_port()[1]

    def stop(self):
        self.own.stop()
        self.own._server.server_close()

    def away_for(self, seconds):
        self.stop()
        self.timer = threading.Timer(seconds, self.start)
        self.timer.start()


@pytest.fixture(scope="module")
def server():
    (server := Server()).start()
    yield server
    server.stop()


@pytest.fixture
def s3(server, monkeypatch):
    import s3fs

    settings = {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": SECRET, "ENDPOINT_URL": f"http://127.0.0.1:{server.port}"}
    settings |= {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "1"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    (fs := s3fs.S3FileSystem(use_listings_cache=False)).mkdir("bucket")
    yield fs
    fs.rm("bucket", recursive=True)


def as_lines(texts):
    return gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in texts).encode())


def upload(s3, parts=4):
    size = len(TEXTS) // parts
    s3.pipe({f"bucket/web/{n:02d}.jsonl.gz": as_lines(TEXTS[n * size :][:size]) for n in range(parts)})


def test_files_folders_and_patterns_read_as_on_a_disk(s3):
    upload(s3)
    pd.DataFrame({"text": UNSEEN}).to_parquet("more.parquet")
    s3.put_file("more.parquet", "bucket/web/z/more.parquet")
    s3.pipe({"bucket/web/.hidden.txt": b"no", "bucket/web/README.md": b"About.", "bucket/website.txt": b"no"})
    with pytest.warns(UserWarning, match="README"):
        assert list(read_documents("s3://bucket/web")) == TEXTS + UNSEEN
    assert list(read_documents("s3://bucket/web/0?.jsonl.gz")) == TEXTS
    assert list(read_documents(["s3://bucket/web/z/", Path("more.parquet")])) == 2 * UNSEEN
    with pytest.raises(FasthugsError, match="No file or folder matches s3://bucket/wbe"):
        list(read_documents("s3://bucket/wbe"))


@pytest.mark.parametrize("pattern", ["", "/**/*", "/a[1].txt", "/x [old]", "/.ipynb*/*", "/p-?/lang=en/*.txt"])
def test_odd_names_read_as_on_a_disk(s3, tok, pattern):
    for name in "a[1].txt", "a1.txt", "x [old]/b.txt", "p-1/lang=en/c #1%20é.txt", ".ipynb_checkpoints/a1.txt":
        (file := Path("odd", name)).parent.mkdir(exist_ok=True, parents=True)
        file.write_text(f"The text of {name}", "utf-8"), s3.put_file(str(file), f"bucket/odd/{name}")
    here, there = prepare(f"odd{pattern}", tok, "here"), prepare(f"s3://bucket/odd{pattern}", tok, "there", workers=1)
    assert here.hashes.tolist() == there.hashes.tolist()


def test_a_store_with_brackets_in_its_name_tidies_only_itself(s3, tok):
    upload(s3)
    for name in "store1", "store[1]":
        prepare("s3://bucket/web", tok, f"s3://bucket/{name}", workers=1)
    prepare("s3://bucket/web/00.jsonl.gz", tok, "s3://bucket/store[1]", workers=1)
    assert [len(s3.ls(f"bucket/{name}/shards")) for name in ("store1", "store[1]")] == [4, 1]


def test_a_listing_of_several_pages_is_read_whole(s3):
    s3.pipe({f"bucket/many/{n:04d}.txt": f"text {n}".encode() for n in range(1010)})
    assert list(read_documents("s3://bucket/many/")) == [f"text {n}" for n in range(1010)]
    assert len(remote.Remote("s3://bucket/many/*.txt").matches()) == 1010


def test_a_read_outlasts_the_server_and_is_named_if_it_stays_away(s3, server, monkeypatch):
    monkeypatch.setattr(remote, "_BLOCK", 1 << 16)
    lines = [f"line {n} of a long file" for n in range(40_000)]
    s3.pipe("bucket/long.txt", "\n".join(lines).encode())
    first = next(documents := read_documents("s3://bucket/long.txt"))
    server.away_for(4)
    assert [first, *documents] == lines
    server.timer.join()
    monkeypatch.setenv("FASTHUGS_RETRY_SECONDS", "0")
    next(documents := read_documents("s3://bucket/long.txt"))
    server.stop()
    try:
        with pytest.raises(FasthugsError, match="Could not read s3://bucket/long.txt"):
            list(documents)
    finally:
        server.start()


def test_an_object_that_shrinks_is_no_end_of_file(s3, monkeypatch):
    monkeypatch.setattr(remote, "_BLOCK", 1 << 16)
    monkeypatch.setenv("FASTHUGS_RETRY_SECONDS", "0")
    s3.pipe("bucket/long.txt", content := b"a line of a long file\n" * 40_000)
    next(documents := read_documents("s3://bucket/long.txt"))
    s3.pipe("bucket/long.txt", content[:-22])
    with pytest.raises(FasthugsError, match="Could not read s3://bucket/long.txt"):
        list(documents)


@pytest.mark.parametrize("options", [{}, {"workers": 2, "near_dedupe": True}])
def test_a_store_is_written_there_and_fetched_once(s3, tok, options, monkeypatch):
    upload(s3)
    prepare("s3://bucket/web", tok, "s3://bucket/store", **options)
    local = prepare("s3://bucket/web", tok, "local", **options)
    rows = [original_rows(MLMDataLoaders.from_files(one, tok).train) for one in ("s3://bucket/store", local.path)]
    assert rows[0] == rows[1] and not s3.exists("bucket/store/work")
    monkeypatch.setattr(remote.Remote, "open", None)
    assert original_rows(MLMDataLoaders.from_files("s3://bucket/store", tok).train) == rows[0]
    with pytest.raises(FasthugsError, match="not a token store"):
        prepare("s3://bucket/web", tok, "s3://bucket/web", **options)


def test_a_list_of_urls_with_spaces_is_no_list_of_texts(s3):
    s3.pipe({"bucket/my data/a.txt": b"one", "bucket/my data/b/c.txt": b"two", "bucket/my data/empty/": b""})
    assert list(read_documents(["s3://bucket/my data/a.txt", "s3://bucket/my data/b"])) == ["one", "two"]
    assert list(read_documents("s3://bucket/my data/*")) == ["one", "two"]
    s3.pipe("bucket/my data/b/Not::data.pdf", b"%PDF")
    with pytest.warns(UserWarning, match="Passed over 1"):
        assert list(read_documents("s3://bucket/my data/b")) == ["two"]
    assert list(read_documents(texts := ["s3://bucket is down again", "chrome://settings crashes"])) == texts


def test_a_bad_record_ends_the_search_for_near_copies_there(s3, checkpoint):
    upload(s3, parts=2)
    s3.pipe("bucket/web/99.jsonl", b'{"text": "fine"}\n{oops\n')
    argv = ["s3://bucket/web", "--model", checkpoint, "--workers", "1", "--near-dedupe", "--out", "s3://bucket/store"]
    ended = subprocess.run([sys.executable, "-m", "fasthugs", "prepare", *argv], stderr=subprocess.PIPE, timeout=120)
    assert ended.returncode == 1 and b"99.jsonl, line 2" in ended.stderr


def test_an_object_that_grows_after_the_listing_is_not_cut_short(s3):
    s3.pipe({"bucket/web/1.txt": b"one", "bucket/web/2.txt": b"two"})
    next(documents := read_documents("s3://bucket/web"))
    s3.pipe("bucket/web/2.txt", b"a longer text")
    with pytest.raises(FasthugsError, match="2.txt was changed"):
        list(documents)


def test_nothing_there_is_lost_to_a_store(s3, tok, monkeypatch):
    s3.pipe("bucket/mine/tokens.bin", b"mine")
    with pytest.raises(FasthugsError, match="not a token store"):
        prepare(TEXTS, tok, "s3://bucket/mine")
    prepare(TEXTS, tok, "s3://bucket/store")
    upload = remote.Remote.upload
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(remote.Remote, "upload", lambda to, file: 1 / 0 if file.suffix == ".json" else upload(to, file))
        prepare(UNSEEN, tok, "s3://bucket/store")
    assert MLMDataLoaders.from_files("s3://bucket/store", tok, valid_pct=0).train.document_count == len(TEXTS)


@pytest.mark.parametrize("is_uploaded", [False, True])
def test_a_damaged_copy_is_fetched_again(s3, tok, is_uploaded):
    prepare(TEXTS, tok, "local" if is_uploaded else "s3://bucket/store")
    if is_uploaded:
        s3.put("local", "bucket/store", recursive=True)
    rows = original_rows(MLMDataLoaders.from_files("s3://bucket/store", tok, cache_dir="cache").train)
    next(Path("cache").rglob("tokens.bin")).unlink()
    assert original_rows(MLMDataLoaders.from_files("s3://bucket/store", tok, cache_dir="cache").train) == rows


@pytest.mark.parametrize(
    "url",
    [
        "http://{}@127.0.0.1/a.txt",
        "http://127.0.0.1/a.txt?a/{}",
        "s3://key:a/{}@bucket/a.txt",
        "simplecache::s3://key:{}@bucket/a.txt",
    ],
)
@pytest.mark.parametrize("flag", [[], ["--config"]])
def test_a_secret_in_a_url_is_not_repeated(s3, checkpoint, url, flag, capsys):
    assert main(["pretrain", *flag, url.format(SECRET), "--model", str(checkpoint), "--out", "run"]) == 1
    assert "holds a password" in (said := "".join(capsys.readouterr())) and SECRET not in said


@pytest.fixture
def site():
    "The URL of a plain web server, and the statuses with which it is to answer first."
    statuses = []

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(statuses.pop()) if statuses else super().send_head()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as own:
        threading.Thread(target=own.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{own.server_port}", statuses
        own.shutdown()


def test_a_web_server_is_asked_again_and_its_changes_are_seen(site, tok, monkeypatch):
    url, statuses = site
    for date, text in enumerate(["the cat sat", "the dog sat"]):
        Path("a.txt").write_text(text), os.utime("a.txt", (date, date)), statuses.extend([503] * 4)
        stores = [MLMDataLoaders.from_files(one, tok, valid_pct=0).train for one in (f"{url}/a.txt", "a.txt")]
        assert original_rows(stores[0]) == original_rows(stores[1])
    assert list(read_documents(f"{url}/*.txt")) == [text]
    with pytest.raises(FasthugsError, match="No file or folder matches"):
        list(read_documents(f"{url}/b.txt"))
    monkeypatch.setattr(remote, "_BLOCK", 4), Path("c.txt").write_text(text)
    with pytest.raises(FasthugsError, match="cannot send a part"):
        list(read_documents(f"{url}/c.txt"))


def test_preparing_outlasts_the_server(s3, server, tok):
    upload(s3, parts=12)

    def interrupt():
        while not s3.exists("bucket/store/shards"):
            pass
        server.away_for(8)

    (thread := threading.Thread(target=interrupt, daemon=True)).start()
    prepare("s3://bucket/web", tok, "s3://bucket/store", workers=2)
    thread.join(), server.timer.join()
    store = MLMDataLoaders.from_files("s3://bucket/store", tok).train.plan.parts[0][0]
    assert store.tokens[:].tolist() == prepare(TEXTS, tok, "whole").tokens.tolist()


def test_the_commands_take_urls_and_keep_credentials_out_of_what_they_write(s3, checkpoint, capsys):
    upload(s3)
    s3.pipe({"bucket/other.jsonl.gz": as_lines(UNSEEN), "bucket/web/test.jsonl.gz": as_lines(UNSEEN[:3])})
    s3.pipe("bucket/labels.csv", LABELLED.to_csv(index=False).encode())
    model, web, other = ["--model", str(checkpoint)], "s3://bucket/web/0*", "s3://bucket/other.jsonl.gz"
    for argv in [
        ["pretrain", "s3://bucket/web", *model, "--watch", other, "--steps", "2", "--out", "run"],
        ["pretrain", "--config", "run/config.yml", "--out", "again"],
        ["pretrain", web, *model, "--valid", other, "--steps", "2", "--dry-run"],
        ["prepare", web, *model, "--out", "s3://bucket/store"],
        ["inspect", "s3://bucket/store", other, *model],
        ["evaluate", str(checkpoint), "s3://bucket/store", other],
        ["tokenizer", web, "--vocab-size", "400", "--out", "tok"],
        ["shrink", str(checkpoint), web, "--out", "small"],
        [
            "classify",
            "s3://bucket/labels.csv",
            *model,
            "--text-col",
            "text",
            "--steps",
            "2",
            "--folds",
            "1",
            "--out",
            "c",
        ],
        ["predict", "c", other, "--out", "labels.csv"],
    ]:
        assert main(argv) == 0, capsys.readouterr().err
    assert "- s3://bucket/web\n" in Path("run/config.yml").read_text()
    assert main(["pretrain", web, *model, "--out", "s3://bucket/run"]) == 1 and not Path("s3:").exists()
    assert main(["inspect", f"s3://key:{SECRET}@bucket/web", *model]) == 1
    assert SECRET not in "".join(capsys.readouterr())
    assert not any(SECRET.encode() in file.read_bytes() for file in Path().rglob("*") if file.is_file())
