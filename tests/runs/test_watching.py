import gzip
import json
import time
from itertools import count
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import yaml
from helpers import (
    LABELLED,
    TEXTS,
    UNSEEN,
    At,
    logged,
    same_weights,
    tiny_classifier,
    tiny_config,
    tiny_learner,
    weights,
)
from nbclient import NotebookClient

from fasthugs.cli.main import main
from fasthugs.lm import Callback, FasthugsError, MLMDataLoaders, mlm_learner

OTHER = [" ".join(reversed(text.split())) for text in TEXTS[:30]]


@pytest.fixture
def news():
    Path("news.txt").write_text("\n".join(OTHER), encoding="utf-8")
    return "news.txt"


def steps_with(run, figure):
    return [record["step"] for record in logged(run) if figure in record]


def test_watching_reports_at_every_validation_and_changes_no_weight(tok, news):
    plain, learn = tiny_learner(tok), tiny_learner(tok)
    first = learn.test(news)[0]
    plain.pretrain("plain", steps=5, eval_every=2)
    state = learn.pretrain("run", steps=5, eval_every=2, watch=Path(news))
    assert same_weights(weights(plain), weights(learn)) and steps_with("run", "valid_loss_news") == [0, 2, 4, 5]
    ends = [logged("run")[step]["valid_loss_news"] for step in (0, 5)]
    assert ends == pytest.approx([first, learn.test(news)[0]])
    assert learn.recorder.metric_names[-2] == "valid_loss_news" and learn.recorder.values[-1][-1] == ends[1]
    assert yaml.safe_load(Path("run/config.yml").read_text())["watch"] == [str(Path(news).absolute())]
    assert f"valid_loss_news   {ends[0]:.4f} -> {ends[1]:.4f}" in repr(state) and len(repr(state).splitlines()) == 5


def test_the_watched_texts_may_change_between_starts(tok, news):
    calm, learn = tiny_learner(tok), tiny_learner(tok)
    calm.pretrain("calm", steps=6, eval_every=2)
    stop = At(3, lambda learn: setattr(learn.state, "stop_reason", "interrupted"))
    tiny_learner(tok).pretrain("run", steps=6, eval_every=2, watch=[news], cbs=stop)
    learn.pretrain("run", steps=6, eval_every=2, watch={"mine": OTHER[:5], "loader": learn.dls.valid})
    assert same_weights(weights(calm), weights(learn))
    assert (steps_with("run", "valid_loss_news"), steps_with("run", "valid_loss_mine")) == ([0, 2], [4, 6])
    assert logged("run")[6]["valid_loss_loader"] == logged("run")[6]["valid_loss"]


def test_watched_files_need_not_have_the_training_columns(tok, news):
    frame = pd.DataFrame({"abstract": TEXTS, "title": TEXTS[::-1]})
    dls = MLMDataLoaders.from_df(frame, tok, text_col="abstract", max_seq_len=48, device="cpu")
    Path("wiki.jsonl.gz").write_bytes(gzip.compress("\n".join(json.dumps({"text": text}) for text in OTHER).encode()))
    pd.DataFrame({"text": "no", "abstract": OTHER}).to_csv("papers.csv", index=False)
    found = (
        mlm_learner(dls, tiny_config()).pretrain("run", steps=1, watch=[news, "wiki.jsonl.gz", "papers.csv"]).metrics
    )
    assert found["valid_loss_news"] == found["valid_loss_wiki"] == found["valid_loss_papers"]


def test_watching_without_a_validation_set_chooses_no_weights(tok, news):
    state = tiny_learner(tok, valid_pct=0).pretrain("run", steps=3, eval_every=2, watch=news)
    assert steps_with("run", "valid_loss_news") == [0, 2, 3] and state.best_step is None
    assert "| loss on watched text 1 |" in (card := Path("run/model/README.md").read_text()) and "news" not in card


def test_a_classifier_watches_labelled_texts(tok, news):
    learn = tiny_classifier(tok)
    state = learn.fit_run("run", steps=2, watch={"few": (few := LABELLED[:9].assign(text=UNSEEN[:9]))})
    assert state.metrics["valid_loss_few"] == pytest.approx(learn.test(few)[0])
    with pytest.raises(FasthugsError, match="watched text 'news' cannot be used"):
        learn.fit_run("other", watch=news)


def test_bad_watched_files_are_named_before_any_training(tok, news):
    Path("news.csv").write_text("text\nHello there.\n")
    Path("empty.txt").touch()
    learn = tiny_learner(tok)
    for watch, message in [
        ("new.txt", "did you mean 'news.txt'"),
        ([news, "news.csv"], "both be logged as valid_loss_news"),
        ("empty.txt", "watched text 'empty'"),
        (LABELLED, "sources with names"),
    ]:
        for start in (learn.pretrain, learn.dry_run):
            with pytest.raises(FasthugsError, match=message):
                start("run", watch=watch)
    assert not Path("run").exists()


def test_a_time_limit_reserves_for_watching(tok, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Tick(Callback):
        def after_pred(self):
            now[0] += 1

    stop = At(3, lambda learn: setattr(learn.state, "stop_reason", "interrupted"))
    tiny_learner(tok).pretrain("run", time_limit=60, eval_every=99, cbs=[Tick, stop])
    assert (
        tiny_learner(tok)
        .pretrain("run", time_limit=60, eval_every=99, watch={"all": [f"new {text}" for text in TEXTS]}, cbs=Tick)
        .finished
    )
    assert 45 < now[0] <= 60


def test_a_dry_run_counts_the_watched_texts(tok, monkeypatch):
    monkeypatch.setattr("fasthugs.runs.dry_run.perf_counter", count().__next__)  # a second for each batch
    learn = tiny_learner(tok)
    plain, watching = (learn.dry_run(steps=2, watch=watch) for watch in (None, {"again": learn.dls.valid}))
    assert watching.validation_seconds == 2 * plain.validation_seconds > 0


def test_the_flag_and_the_saved_settings(checkpoint, corpus, news):
    main(["pretrain", corpus, "--model", checkpoint, "--watch", news, "--steps", "1", "--out", "run"])
    main(["pretrain", "--config", "run/config.yml", "--out", "again"])
    first, second = ([record["valid_loss_news"] for record in logged(run)] for run in ("run", "again"))
    assert first == second and len(first) == 2


@pytest.mark.slow
def test_a_notebook_shows_a_table_a_plot_and_a_summary(checkpoint, corpus, news):
    cell = f"""from fasthugs.lm import *
dls = MLMDataLoaders.from_files({corpus!r}, {checkpoint!r}, max_seq_len=48, device="cpu")
mlm_learner(dls).pretrain("run", steps=4, eval_every=2, watch={news!r}, cbs=ShowGraphCallback())"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    outputs = NotebookClient(notebook, timeout=300).execute().cells[0].outputs
    [table], [_] = ([o.data[kind] for o in outputs if kind in o.get("data", {})] for kind in ("text/html", "image/png"))
    printed = "".join(output.get("text", "") for output in outputs)
    assert "valid_loss" not in printed and "shadowing" not in printed
    assert "<th>valid_loss_news</th>" in table and table.count("</tr>") == 4
    assert f"<td>{logged('run')[-1]['valid_loss']:.6f}</td>" in table
    assert outputs[-1].data["text/plain"].startswith("Finished (steps): 4 steps")
