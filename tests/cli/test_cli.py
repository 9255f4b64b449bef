import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from helpers import logged, same_weights
from safetensors.torch import load_file

from fasthugs.cli.flags import COMMANDS
from fasthugs.cli.main import main, parse
from fasthugs.errors import FasthugsError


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
    new_model = "--model tiny --scratch --tokenizer tok --steps 40 --max-tokens 512".split()
    run("pretrain", "store", corpus, "--weights", 1, 2, *new_model, "--out", "run")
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
        ("a.csv --steps 1:30", "'1:30' is not a whole number"),
        (f"a.csv --seed {10**30}", "seed is beyond"),
        ("a.csv --num-workers 100000", "num_workers is beyond"),
        ("a.csv --config clock.yml", "'1:30'; give seconds"),
        ("a.csv --config deep.yml", "deep.yml"),
        ("a.csv --config later.yml", "upgrade fasthugs"),
        ("a.csv --config nested.yml", "--watch: it takes a single word"),
        ("a.csv --config maybe.yml", "'maybe' is not yes or no"),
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
    Path("later.yml").write_text("format: 99")
    Path("nested.yml").write_text("watch: {a: b}")
    Path("maybe.yml").write_text("dedupe: maybe")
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


@pytest.mark.slow
def test_an_unknown_model_and_no_network_are_told_apart():
    with ThreadingHTTPServer(("127.0.0.1", 0), NothingHere) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        unknown = fasthugs_with({"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}, "fill", "no/model", "[MASK]")
        server.shutdown()
    offline = fasthugs_with({"HF_HUB_OFFLINE": "1"}, "fill", "no/model", "[MASK]")
    for result, message in ((unknown, "check the name"), (offline, "connect to the network")):
        assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.slow
def test_the_scratch_demo_needs_no_network_and_warns_of_nothing():
    result = fasthugs_with({"HF_HUB_OFFLINE": "1"}, "demo", "--scratch", "--steps", "5")
    assert (result.returncode, result.stderr) == (0, "") and "before:" in result.stdout


@pytest.mark.parametrize("command", ["pretrain", "classify", "tag"])
def test_a_long_help_has_headings_and_starts_with_few_flags(command, capsys):
    "If this fails for a new flag, give it a place in `cli/flags`."
    with pytest.raises(SystemExit):
        main([command, "--help"])
    sections = re.split(r"\n\n(?=\S.*:\n)", capsys.readouterr().out)[2:]
    listed = [re.findall(r"(?m)^  (--[\w-]+)", section) for section in sections]
    assert sections[0].startswith("main options:") and listed[0][:3] == ["--model", "--out", "--dry-run"]
    assert len(listed) >= 9 and max(map(len, listed)) <= 14
    assert sum(map(len, listed)) == len(parse(command, []))  # which lacks --config, and has DATA


@pytest.mark.parametrize(
    "argv, words",
    [
        ("pretrain --data a.txt", "give DATA without one, as in `fasthugs pretrain DATA... --model"),
        ("inspect --data=a.txt", "give DATA without one"),
        ("evaluate --model m a.txt", "give MODEL without one"),
        ("fill m --text a", "give TEXT without one"),
        ("fill m", "required: TEXT;"),
        ("inspect", "required: DATA;"),
        ("prepare a.txt", "required: --model, --out;"),
        ("fill m two words", "'words' is one argument too many"),
        ("cache purge", "not 'list', nor 'clear'"),
        ("pretrain a.txt --lr seek", "not a number, nor 'find'"),
        ("pretrain a.txt --max-tokens 1.5", "not a whole number, nor 'auto'"),
        ("pretrain a.txt --first 5", "--first is for a dataset on the Hub"),
        ("pretrain --dataset org/name --valid-split test --valid a.txt", "Both --valid-split and --valid"),
        ("inspect --dataset org/name --first 0", "first is 0"),
        ("inspect org/name", "or give it as --dataset"),
    ],
)
def test_a_hint_leads_somewhere(argv, words, capsys):
    assert main(argv.split()) == 1 and words in capsys.readouterr().err


def test_flags_are_spelt_out_and_auto_keeps_bs():
    with pytest.raises(FasthugsError, match="no flag --warm .did you mean '--warmup'"):
        parse("pretrain", ["--warm", "0.2"])
    settings = parse("pretrain", ["--warmup", "0.2", "--valid-seed=3", "--", "--wa"])
    assert (settings["warmup"], settings["valid_seed"], settings["data"]) == (0.2, 3, ["--wa"])
    Path("a.yml").write_text("bs: 8\nlr: find")
    settings = parse("pretrain", ["--config", "a.yml", "--max-tokens", "auto"])
    assert (settings["bs"], settings["max_tokens"], settings["lr"]) == (8, "auto", "find")
    assert parse("evaluate", ["m", "--json", "a.txt", "b.txt", "--pseudo"])["data"] == ["a.txt", "b.txt"]
    with pytest.raises(FasthugsError, match="'more.jsonl' is one argument too many"):
        parse("pretrain", ["a.txt", "--retrieval", "queries.jsonl", "more.jsonl"])
    assert parse("pretrain", ["--seed", str(2**64 - 1)])["seed"] == 2**64 - 1


def test_a_dry_run_writes_no_weights(run, corpus, checkpoint):
    printed = run("pretrain", corpus, "--model", checkpoint, "--out", "run", "--dry-run", "--epochs", 2)
    assert re.search(r"passes +2\n", printed) and "expected duration" in printed
    run("pretrain", corpus, "--model", "tiny", "--vocab-size", 300, "--max-seq-len", 16, "--dry-run")
    assert not list(Path().iterdir())
    Path("a.csv").write_text("text,label\n" + "".join(f"word {i},{'ab'[i % 2]}\n" for i in range(40)))
    other = shutil.copytree(checkpoint, "other")
    printed = run("classify", "a.csv", "--model", checkpoint, other, "--seeds", 3, "--out", "run", "--dry-run")
    assert re.findall(r"fine-tuning +(\d+)", printed) == ["12", "13"] and not Path("run").exists()


def test_what_was_found_is_stored_and_repeats_the_run(run, corpus, checkpoint):
    run("pretrain", corpus, "--model", checkpoint, "--out", "a", "--steps", 3, "--max-tokens", "auto", "--lr", "find")
    config = yaml.safe_load(Path("a/config.yml").read_text())
    assert isinstance(config["max_tokens"], int) and isinstance(config["lr"], float) and Path("a/lr_find.png").exists()
    run("pretrain", "--config", "a/config.yml", "--out", "b")
    assert Path("a/model/model.safetensors").read_bytes() == Path("b/model/model.safetensors").read_bytes()


def test_auto_keeps_the_step_of_a_preset(run, corpus):
    run("pretrain", corpus, "--model", "tiny", "--vocab-size", 300, "--out", "a", "--steps", 1, "--max-tokens", "auto")
    config = yaml.safe_load(Path("a/config.yml").read_text())
    assert config["max_seq_len"] == 128 and config["max_tokens"] * config["accumulate"] == pytest.approx(2048, rel=0.1)
