"`--dataset`, with the real client and a local stand-in for the Hub."

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import yaml
from datasets import ClassLabel, Dataset, Features, List, Value
from helpers import TEXTS

from fasthugs.text.reading.sources import read_documents
from fasthugs.text.storage.cache import HubSplit, fetched

COMMIT = "c0" * 20
CARD = """---
configs:
- config_name: prose
  data_files:
  - {split: train, path: prose/train-*}
  - {split: validation, path: prose/validation-*}
- config_name: tagged
  data_files:
  - {split: train, path: tagged/train-*}
---
"""


def parquet(columns, **features):
    Dataset.from_dict(columns, Features(features)).to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def prose(texts):
    columns = {"text": texts, "label": [number % 2 for number in range(len(texts))]}
    return parquet(columns, text=Value("string"), label=ClassLabel(names=["even", "odd"]))


@pytest.fixture(scope="module")
def files():
    sentences = {"tokens": [["word", str(number)] for number in range(30)], "tags": [[1, 0]] * 30}
    return {
        "README.md": CARD.encode(),
        **{f"prose/train-{shard}.parquet": prose(TEXTS[25 * shard : 25 * shard + 25]) for shard in range(4)},
        "prose/validation-0.parquet": prose(TEXTS[100:]),
        "tagged/train-0.parquet": parquet(
            sentences, tokens=List(Value("string")), tags=List(ClassLabel(names=["O", "B-THING"]))
        ),
    }


class StandIn(BaseHTTPRequestHandler):
    "Serves the dataset org/corpus, and notes whose content was asked for."

    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def entries(self):
        files = self.server.files
        folders = {name.rpartition("/")[0] for name in files} - {""}
        found = [{"type": "directory", "path": folder, "oid": COMMIT} for folder in folders]
        return found + [{"type": "file", "path": name, "size": len(files[name]), "oid": COMMIT} for name in files]

    def do_GET(self):
        path, query = unquote(urlsplit(self.path).path), parse_qs(urlsplit(self.path).query)
        if "/datasets/org/corpus" not in path:
            return self.reply({}, 404, X_Error_Code="RepoNotFound")
        if tree := re.search(r"/tree/\w+/?(.*)", path):
            deep = query.get("recursive", [""])[0].lower() == "true"
            inside = re.escape(tree[1] and f"{tree[1]}/") + (".+" if deep else "[^/]+")
            return self.reply([entry for entry in self.entries() if re.fullmatch(inside, entry["path"])])
        if path.startswith("/api/"):
            return self.reply({"id": "org/corpus", "sha": COMMIT})
        if (content := self.server.files.get(name := path.split("/", 6)[6])) is None:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        if self.command == "GET":
            self.server.fetched.add(name)
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X_Repo_Commit": COMMIT}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(content[int(part[1]) : int(part[2]) + 1], 206, **headers)
        return self.reply(content, **headers)

    do_HEAD = do_GET

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.reply([entry for entry in self.entries() if re.search(rf'["=]{entry["path"]}("|&|$)', asked)])


@pytest.fixture
def hub(files):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.files, server.fetched = files, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


# The Hub's address is read on import, hence a process. It may reach no other host.
SCRIPT = """
import contextlib, io, json, sys
def stay_local(event, arguments):
    assert event != "socket.getaddrinfo" or arguments[0] == "127.0.0.1", arguments
sys.addaudithook(stay_local)
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # which asks a second server
from fasthugs.cli.main import main
for command in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        code = main(command.split())
    print(json.dumps([code, out.getvalue()]))
"""


def fasthugs(hub, *commands):
    "The exit code and the output of each command."
    env = {name: value for name, value in os.environ.items() if not re.search("(?i)proxy|^HF_", name)}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": os.path.abspath("hf")}
    env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "FASTHUGS_CACHE": "cache"}
    done = subprocess.run([sys.executable, "-c", SCRIPT, *commands], env=env, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
def test_the_first_documents_come_without_the_rest_and_the_run_repeats(hub, checkpoint):
    dataset = f"--dataset org/corpus --dataset-config prose --first 30 --model {checkpoint}"
    results = fasthugs(
        hub,
        f"inspect {dataset} --json",
        f"pretrain {dataset} --valid-split validation --steps 2 --out a",
        "cache list",
        "cache clear",
        "cache list",
        "pretrain --config a/config.yml --out b",
    )
    assert [code for code, _ in results] == [0] * 6, results
    assert '"documents": 30,' in results[0][1]
    assert "org/corpus, prose, train, first 30" in results[2][1] and "org/corpus" not in results[4][1]
    shards = {"prose/train-0.parquet", "prose/train-1.parquet", "prose/validation-0.parquet"}
    assert hub.fetched == {"README.md", *shards}
    config = yaml.safe_load(Path("a/config.yml").read_text())
    assert (config["data"], config["dataset"], config["valid_split"]) == ([], "org/corpus", "validation")
    assert Path("a/model/model.safetensors").read_bytes() == Path("b/model/model.safetensors").read_bytes()


@pytest.mark.slow
def test_labels_keep_their_names_and_mistakes_are_named(hub, checkpoint):
    dataset = f"--model {checkpoint} --dataset org/corpus"
    classified, tagged, *mistakes = fasthugs(
        hub,
        f"classify {dataset} --dataset-config prose --test-split validation --steps 1 --out classes",
        f"tag {dataset} --dataset-config tagged --steps 1 --out tags",
        f"inspect {dataset}",
        f"inspect {dataset} --dataset-config prose --split dev",
        f"inspect {dataset.replace('org/corpus', 'org/nothing')}",
    )
    assert classified[0] == tagged[0] == 0 and "On 20 test texts" in classified[1], (classified, tagged)
    assert "odd" in Path("classes/model/config.json").read_text()
    assert "B-THING" in Path("tags/model/config.json").read_text()
    for (code, message), words in zip(mistakes, ["'prose', 'tagged'", "'train', 'validation'", "doesn't exist"]):
        assert code == 1 and words in message and message.count("\n") == 1
    assert len(list(Path("cache").glob("*dataset-*/"))) == 3


def test_a_column_of_mixed_types_keeps_its_texts_as_they_are():
    Path("mixed").mkdir()
    Path("mixed/train.jsonl").write_text('{"text": "It said \\"no\\"."}\n{"text": 1984}\n')
    assert list(read_documents(fetched(HubSplit("mixed"), "cache"))) == ['It said "no".', "1984"]
