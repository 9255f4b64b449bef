import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import logged, same_weights
from safetensors.torch import load_file

from fasthugs.cli.main import main
from fasthugs.cli.parser import COMMANDS, parse


@pytest.fixture
def run(capsys):
    def run(*argv, code=0):
        assert main(list(map(str, argv))) == code, capsys.readouterr().err
        captured = capsys.readouterr()
        return captured.err if code else captured.out

    return run


def test_help_imports_nothing_heavy():
    script = f"""
import contextlib, sys
from fasthugs.cli.main import main
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert not {{"torch", "transformers", "fastai", "numpy"}} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.count(
        "usage:"
    ) == len(COMMANDS)
    assert "pretrain" in subprocess.check_output([sys.executable, "-m", "fasthugs", "--help"], text=True)


def test_the_whole_job(run, corpus, checkpoint):
    run("tokenizer", corpus, "--out", "tok", "--vocab-size", 400, "--kind", "unigram")
    assert json.loads(run("inspect", corpus, "--model", "tok", "--json"))["documents"] == 120
    assert "pieces per word" in run("inspect", corpus, "--model", "tok", "--cache-dir", "cache")
    run("prepare", corpus, "--model", "tok", "--out", "store")
    run(
        "pretrain",
        "store",
        corpus,
        "--weights",
        1,
        2,
        "--model",
        "tiny",
        "--scratch",
        "--tokenizer",
        "tok",
        "--out",
        "run",
        "--steps",
        40,
        "--max-tokens",
        512,
    )
    metrics = json.loads(run("evaluate", "run/model", corpus, "--json"))
    assert (
        list(metrics) == ["loss", "accuracy", "perplexity"] and metrics["loss"] < logged("run")[0]["valid_loss"] - 0.3
    )
    assert len(run("fill", "run/model", "key: [MASK]", "--top-k", 3).splitlines()) == 4
    assert "1 new" in run("tokenizer", "--extend", checkpoint, "--words", "aspirin", "--out", "more")
    run("pretrain", corpus, "--model", checkpoint, "--tokenizer", "more", "--out", "grown", "--steps", 1)
    assert "corpus.txt" in run("cache", "list", "--cache-dir", "cache")
    run("cache", "clear", "--cache-dir", "cache")
    assert "0 token" in run("cache", "--cache-dir", "cache")


def test_a_saved_config_repeats_the_run(run, corpus, checkpoint):
    Path("a.yml").write_text(
        f"model: {checkpoint}\nsteps: 99\nlr: 1e-3\nstrategy: word\nrestore_best: false\nseed: 1\ntime_limit: 1h"
    )
    Path("b.yml").write_text("steps: 5\nseed: 2")
    run(
        "pretrain", corpus, "--seed", 3, "--config", "a.yml", "--config", "b.yml", "--out", "first", "--max-tokens", 300
    )
    saved = Path("first/config.yml").read_text()
    assert all(line in saved for line in ("steps: 5\n", "seed: 3\n", "strategy: word\n", "restore_best: false\n"))
    run("pretrain", "--config", "first/config.yml", "--out", "second")
    assert same_weights(*(load_file(f"{name}/model/model.safetensors") for name in ("first", "second")))
    assert "already finished" in run("pretrain", "--config", "first/config.yml", "--out", "first")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("gone.txt", "gone.txt"),
        ("empty.txt", "empty"),
        ("a.csv --text-col nope", "'id', 'text'"),
        ("a.csv --max-seq-len 999", "at most 66"),
        ("a.csv --mlm-probability 1.5", "mlm_probability"),
        ("a.csv --steps many", "steps"),
        ("a.csv --stpes 1", "did you mean '--steps'"),
        ("a.csv --config bad.yml", "did you mean 'epochs'"),
        ("a.csv --config gone.yml", "gone.yml"),
        ("a.csv --out .", "not empty"),
        ("a.csv --out a.csv", "is a file"),
        ("a.csv --model ./gone/model", "no folder"),
        ("", "DATA is missing"),
        ("a.csv --steps 1e20", "steps is beyond"),
        ("a.csv --steps 1:30", "'1:30' is not a number"),
        (f"a.csv --seed {10**30}", "seed is beyond"),
        ("a.csv --num-workers 100000", "num_workers is beyond"),
        ("a.csv --config clock.yml", "'1:30'; give seconds"),
        ("a.csv --config deep.yml", "deep.yml"),
        pytest.param(f"a.csv --out {'x' * 300}", "shorter name", id="long out"),
        pytest.param(f"a.csv --cache-dir {'x' * 300}", "shorter name", id="long cache"),
        pytest.param(f"a.csv --config {'x' * 300}", "too long", id="long config"),
        pytest.param(f"a.csv --model {'x' * 300}", "xxx", id="long model"),
    ],
)
def test_bad_input_is_one_line(run, checkpoint, flags, message):
    Path("empty.txt").write_text("\n")
    Path("a.csv").write_text("id,text\n1,the name\n2,the value")
    Path("bad.yml").write_text("epoch: 1")
    Path("clock.yml").write_text("time_limit: 1:30")
    Path("deep.yml").write_text("data: " + "[" * 5000)
    error = run("pretrain", "--model", checkpoint, "--out", "run", *flags.split(), code=1)
    assert message in error and error.count("\n") == 1 and not Path("run").exists()


def test_a_config_means_what_the_same_flags_mean():
    Path("a.yml").write_text(
        "label_col: no\ntext_col: 1.10\nrevision: 1e3\nseed: 010\nsteps: 2e4\ndedupe: yes\nfast: off"
    )
    settings = parse("classify", ["--config", "a.yml"])
    found = [settings[key] for key in ("label_col", "text_col", "revision", "seed", "steps", "dedupe", "fast")]
    assert found == [["no"], "1.10", "1e3", 10, 20_000, True, False]


class NothingHere(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


def fasthugs_with(environment, *argv):
    environment = os.environ | {"HF_HOME": "hub", "NO_PROXY": "127.0.0.1"} | environment
    return subprocess.run([sys.executable, "-m", "fasthugs", *argv], env=environment, capture_output=True, text=True)


def test_an_unknown_model_and_no_network_are_told_apart():
    with ThreadingHTTPServer(("127.0.0.1", 0), NothingHere) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        unknown = fasthugs_with({"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}, "fill", "no/model", "[MASK]")
        server.shutdown()
    offline = fasthugs_with({"HF_HUB_OFFLINE": "1"}, "fill", "no/model", "[MASK]")
    for result, message in ((unknown, "check the name"), (offline, "connect to the network")):
        assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1


def test_the_scratch_demo_needs_no_network_and_warns_of_nothing():
    result = fasthugs_with({"HF_HUB_OFFLINE": "1"}, "demo", "--scratch", "--steps", "5")
    assert (result.returncode, result.stderr) == (0, "") and "before:" in result.stdout
