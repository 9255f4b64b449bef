"Ordinary mishaps lose no work, and a run that learnt nothing says so."

import errno
import json
import math
import os
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from fastai.losses import CrossEntropyLossFlat
from helpers import (
    LABELLED,
    TEXTS,
    At,
    logged,
    same_weights,
    tiny_classifier,
    tiny_config,
    tiny_dls,
    tiny_learner,
    weights,
)
from transformers import BertTokenizer

from fasthugs.cli.main import main
from fasthugs.lm import (
    Callback,
    ClassifierDataLoaders,
    FasthugsError,
    FasthugsWarning,
    MLMDataLoaders,
    classifier_learner,
    clear_cache,
    list_cache,
    mlm_learner,
    prepare,
    train_ensemble,
)
from fasthugs.text.options import ReadOptions
from fasthugs.text.storage import cache
from fasthugs.text.storage.cache import cached_store
from fasthugs.text.vocabulary.vocab import Vocab
from fasthugs.train.optimizer import AdamW

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock"}


def stop_at(step, number=signal.SIGTERM):
    return At(step, lambda _: signal.raise_signal(number))


@pytest.mark.parametrize("deleted", ["checkpoints", "checkpoints/step-00000006"])
def test_a_model_whose_checkpoints_are_gone_is_replaced_only_on_purpose(tok, deleted):
    for steps in (3, 6):
        tiny_learner(tok).pretrain("run", steps=steps)
    shutil.rmtree(Path("run", deleted))
    before = contents("run")
    with pytest.raises(FasthugsError, match="checkpoints are gone.*--overwrite"):
        tiny_learner(tok).pretrain("run", steps=3)
    assert contents("run") == before
    tiny_learner(tok).pretrain("run", steps=3, overwrite=True)
    assert "| steps | 3 |" in Path("run/model/README.md").read_text()
    assert "overwrite" not in Path("run/config.yml").read_text()


def test_a_run_that_overwrites_resumes_like_any_other(tok):
    tiny_learner(tok).pretrain("run", steps=6)
    shutil.rmtree("run/checkpoints")
    tiny_learner(tok).pretrain("run", steps=4, overwrite=True, cbs=stop_at(2))
    assert tiny_learner(tok).pretrain("run", steps=4).finished


def test_an_ensemble_whose_runs_are_gone_is_not_replaced(tok):
    train = partial(train_ensemble, partial(mlm_learner, model=tiny_config()), tiny_dls(tok), "runs", 2, steps=1)
    train()
    shutil.rmtree("runs/seed-43")
    with pytest.raises(FasthugsError, match="checkpoints are gone"):
        train()
    assert len(train(overwrite=True).model.members) == 2


def test_asking_for_a_finished_run_again_keeps_the_users_edits(tok):
    tiny_learner(tok).pretrain("run", steps=2)
    Path("run/model/README.md").write_text("My own card.")
    tiny_learner(tok).pretrain("run", steps=2)
    assert Path("run/model/README.md").read_text() == "My own card."


def test_no_output_replaces_an_input(checkpoint, corpus, capsys):
    LABELLED.to_csv("labelled.csv", index=False)
    for command in (
        f"prepare {corpus} --model {checkpoint} --out store",
        f"tokenizer --extend {checkpoint} --words aspirin --out tok",
        f"classify labelled.csv --model {checkpoint} --steps 1 --out run",
    ):
        assert main(command.split()) == 0
    os.symlink("store", "link")
    before = contents()
    for command, cause in (
        (f"prepare store --model {checkpoint} --out store", "would replace"),
        (f"prepare link --model {checkpoint} --out store", "would replace"),
        (f"prepare store/*.bin --model {checkpoint} --out store", "would replace"),
        (f"prepare store --model {checkpoint} --out other", "token store"),
        ("tokenizer store --out other", "token store"),
        ("tokenizer run --out other", "a run"),
        ("tokenizer --extend tok --words statin --out tok", "would replace"),
        ("predict run/model labelled.csv --out labelled.csv --overwrite", "would replace"),
        (f"classify run/predictions.csv --model {checkpoint} --out run", "would replace"),
        ("classify labelled.csv --model run/model --out run --overwrite", "would replace"),
    ):
        assert main(command.split()) == 1 and cause in capsys.readouterr().err, command
    assert contents() == before


@posix
@pytest.mark.parametrize("name, reason", [("SIGHUP", "hung up"), ("SIGUSR1", "terminated")])
def test_a_hang_up_or_a_schedulers_warning_saves(tok, name, reason):
    number, calm, learn = getattr(signal, name), tiny_learner(tok), tiny_learner(tok)
    previous = signal.signal(number, signal.SIG_DFL)
    try:
        state = tiny_learner(tok).pretrain("run", steps=6, cbs=stop_at(3, number))
        assert (state.stop_reason, signal.getsignal(number)) == (reason, signal.SIG_DFL)
        assert Path("run/checkpoints/step-00000003").exists()
        signal.signal(number, signal.SIG_IGN)  # as nohup does
        assert learn.pretrain("run", steps=6, cbs=stop_at(4, number)).finished
    finally:
        signal.signal(number, previous)
    calm.pretrain("calm", steps=6)
    assert same_weights(weights(learn), weights(calm))


def test_output_that_is_closed_in_mid_run_saves(tok):
    reader, writer = os.pipe()
    with open(writer, "w") as pipe, redirect_stdout(pipe):
        cbs = [At(2, lambda _: os.close(reader)), At(3, lambda _: print("A callback's line", flush=True))]
        state = tiny_learner(tok).pretrain("run", steps=9, cbs=cbs)
    assert state.stop_reason == "unheard" and Path("run/checkpoints/step-00000003").exists()


@posix
@pytest.mark.slow
def test_the_command_piped_into_head_saves_without_a_traceback(checkpoint, corpus):
    flags = f"pretrain {corpus} --model {checkpoint} --steps 99999 --eval-every 5 --out run".split()
    with subprocess.Popen([sys.executable, "-m", "fasthugs", *flags], stdout=-1, stderr=-1) as process:
        process.stdout.readline(), process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)
    assert Path(f"run/checkpoints/step-{logged('run')[-1]['step']:08d}").exists()


@pytest.mark.parametrize("new_one_is_left", [False, True])
def test_a_kill_between_two_renames_loses_no_folder(tok, corpus, new_one_is_left, capsys):
    prepare(corpus, tok, "store")
    tiny_learner(tok).pretrain("run", steps=4, cbs=stop_at(2))
    for folder in map(Path, ("store", "run/checkpoints/step-00000002")):
        if new_one_is_left:
            shutil.copytree(folder, folder.with_name(f".{folder.name}.partial"))
        folder.rename(folder.with_name(f".{folder.name}.old"))
    assert sum(map(len, (dl.dataset for dl in MLMDataLoaders.from_files("store", tok).loaders))) == len(TEXTS)
    assert tiny_learner(tok).pretrain("run", steps=4).finished and "from step 2" in capsys.readouterr().out


@pytest.mark.parametrize("rules", [(), str.strip])
def test_a_file_that_is_edited_while_it_is_read_is_not_cached(tok, rules, monkeypatch):
    path, vocab, opened = Path("a.txt"), Vocab(tok), []
    path.write_text("the name\n")

    def read_after_an_edit(*args, read=cache.read_source):
        if not opened:
            opened.append(path.write_text("the value\n"))
        yield from read(*args)

    monkeypatch.setattr(cache, "read_source", read_after_an_edit)
    with pytest.raises(FasthugsError, match="a.txt was changed while"):
        cached_store(path, vocab, ReadOptions(rules=rules), "cache")
    path.write_text("the name\n")
    assert tok.decode(cached_store(path, vocab, ReadOptions(rules=rules), "cache").tokens) == "the name"


@pytest.mark.parametrize("place, lost", [(0, 1), (5, 1), (-1, 0)])
def test_a_bad_byte_in_the_log_costs_its_own_line_at_most(tok, place, lost, recwarn):
    tiny_learner(tok).pretrain("run", steps=8, cbs=stop_at(6))
    lines = [bytearray(line) for line in Path("run/metrics.jsonl").read_bytes().splitlines(keepends=True)]
    lines[2][place] = 0xFF
    Path("run/metrics.jsonl").write_bytes(b"".join(lines))
    tiny_learner(tok).pretrain("run", steps=8)
    assert [record["step"] for record in logged("run")] == [0, 1, *[2][lost:], 3, 4, 5, 6, 7, 8]
    assert sum("damaged line" in str(warning.message) for warning in recwarn) == lost


@pytest.mark.parametrize("name", ["tokens", "offsets", "hashes", "splits"])
def test_a_flipped_bit_in_a_store_is_found(tok, name):
    pairs = list(zip(TEXTS, TEXTS[1:]))
    stores = prepare(pairs, tok, "store"), cached_store(pairs, Vocab(tok), ReadOptions(), "cache")
    whole = (stores[1].path / f"{name}.bin").read_bytes()
    for store in stores:
        (store.path / f"{name}.bin").write_bytes(whole[:40] + bytes([whole[40] ^ 1]) + whole[41:])
    with pytest.raises(FasthugsError, match="store.*is missing or damaged"):
        MLMDataLoaders.from_files("store", tok)
    assert (cached_store(pairs, Vocab(tok), ReadOptions(), "cache").path / f"{name}.bin").read_bytes() == whole


def test_text_without_a_target_is_refused_for_training_and_named_in_validation():
    tok = BertTokenizer({word: i for i, word in enumerate("[PAD] [UNK] [CLS] [SEP] [MASK] known".split())})
    unknown = [f"word{n}" for n in range(20)]
    with pytest.raises(FasthugsError, match="no token that can be a target"):
        tiny_learner(tok, texts=unknown).pretrain("run", steps=3)
    with pytest.warns(FasthugsWarning, match="validation text has no targets"):
        assert math.isnan(tiny_learner(tok, texts=["known"], valid=unknown).validate()[0])


class WithoutTargets(Callback):
    run_valid = False

    def before_batch(self):
        self.learn.yb = (torch.full_like(self.yb[0], -100),)


class InfiniteGradients(Callback):
    def after_backward(self):
        next(self.learn.model.parameters()).grad.fill_(math.inf)


@pytest.mark.filterwarnings("ignore:Step . was skipped")
@pytest.mark.parametrize(
    "spoil, precision", [(WithoutTargets, "fp32"), (InfiniteGradients, "fp32"), (InfiniteGradients, "fp16")]
)
def test_a_run_that_learnt_nothing_never_finishes_however_often_it_is_started(tok, spoil, precision):
    for _ in range(2):
        with pytest.raises(FasthugsError, match="not finite"):
            tiny_learner(tok).pretrain("run", steps=4, eval_every=2, save_every=1, precision=precision, cbs=spoil)
    assert not Path("run/model").exists()


@pytest.mark.parametrize("flags, rate", [("", 0.3), ("--mlm-probability 0.15", None), ("--config rate.yml", None)])
def test_a_chosen_mask_rate_holds_from_scratch(checkpoint, corpus, flags, rate, capsys):
    Path("rate.yml").write_text("mlm_probability: 0.15")
    assert main(f"pretrain {corpus} --model {checkpoint} --scratch --steps 1 --out run {flags}".split()) == 0
    assert main("pretrain --config run/config.yml --out again".split()) == 0
    for run in ("run", "again"):
        state = json.loads(Path(run, "checkpoints/step-00000001/state.json").read_text())
        assert state["identity"]["train_mlm_probability"] == rate


def test_a_chosen_mask_rate_holds_in_python(tok, capsys):
    tiny_learner(tok, mlm_probability=0.15).pretrain("chosen", steps=1)
    assert "masking in training" not in capsys.readouterr().out
    tiny_learner(tok).pretrain("open", steps=1)
    assert "30% masking in training" in capsys.readouterr().out


def above(draw, least):
    return draw.ids > least


def closing_over(least):
    return lambda draw: draw.ids > least


def weighted(loss_class, first):
    def learner(tok):
        dls = tiny_classifier(tok).dls
        return classifier_learner(dls, tiny_config(), loss_func=loss_class(weight=torch.tensor([first, 1.0, 1.0])))

    return learner


@pytest.mark.parametrize(
    "name, making",
    [
        ("strategy", lambda n: partial(tiny_learner, strategy=partial(above, least=n))),
        ("strategy", lambda n: partial(tiny_learner, strategy=closing_over(n))),
        ("optimizer", lambda n: partial(tiny_learner, learner={"opt_func": partial(AdamW, mom=n / 100)})),
        ("loss", partial(weighted, torch.nn.CrossEntropyLoss)),
        ("loss", partial(weighted, CrossEntropyLossFlat)),
    ],
)
def test_the_arguments_of_a_users_function_belong_to_the_run(tok, name, making):
    making(10)(tok).fit_run("run", steps=4, cbs=stop_at(2))
    with pytest.raises(FasthugsError, match=f"{name}'s arguments"):
        making(20)(tok).fit_run("run", steps=4)
    assert making(10)(tok).fit_run("run", steps=4).finished


def test_show_results_gives_pairs_their_segments(tok):
    learn, seen = tiny_learner(tok, learner={"fast": False}), []
    pairs = learn.dls.test_dl([(a[:30], b[:30]) for a, b in zip(TEXTS, TEXTS[1:9])])
    learn.hf_model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs), with_kwargs=True)
    learn.show_results(dl=pairs, show=False)
    learn.show_results(show=False)
    assert seen[0]["token_type_ids"].any() and "token_type_ids" not in seen[1]


def test_the_config_promises_a_repeat_only_where_it_can_give_one(checkpoint, corpus):
    def learner():
        return mlm_learner(MLMDataLoaders.from_files(corpus, checkpoint, device="cpu"))

    def header(run):
        return Path(run, "config.yml").read_text().partition("format:")[0]

    resumed, fitted, loaded = learner(), learner(), learner()
    resumed.pretrain("resumed", steps=3, cbs=stop_at(1))
    assert "callbacks" in header("resumed")
    resumed.pretrain("resumed", steps=3)
    assert header("resumed").startswith("# Repeat this run")
    fitted.fit(1)
    fitted.save("weights"), loaded.load("weights")
    for run, learn in (("fitted", fitted), ("loaded", loaded)):
        learn.pretrain(run, steps=1)
        assert "earlier training" in header(run) and "Repeat" not in header(run)


def test_thousands_of_labels_are_written_as_the_likeliest_few(checkpoint):
    pd.DataFrame({"text": [f"the name {n}" for n in range(1100)], "label": [f"c{n}" for n in range(1100)]}).to_csv(
        "a.csv"
    )
    Path("b.csv").write_text("text,label\nthe value,c1\nthe list,c2\n")
    assert main(f"classify a.csv --model {checkpoint} --label-kind class --steps 1 --test b.csv --out run".split()) == 0
    assert main("predict run/model run/predictions.csv --top-k 0 --out all.csv".split()) == 0
    few, every = pd.read_csv("run/predictions.csv"), pd.read_csv("all.csv").filter(like="p_c")
    assert few.shape[1] == 4 + 2 * 5 and every.shape[1] == 1100 and few["label"].equals(few["label_1"])
    assert few["probability_1"].tolist() == pytest.approx(every.max(axis=1).tolist(), rel=1e-4)


def test_a_read_only_cache_gets_a_sentence(tok, monkeypatch):
    def refuse(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    tiny_dls(tok, cache_dir="cache")
    monkeypatch.setattr(shutil, "rmtree", refuse)
    with pytest.raises(FasthugsError, match="Permission denied.*permissions"):
        clear_cache("cache")
    assert len(list_cache("cache")) == 1


def test_escape_codes_in_text_do_not_reach_the_terminal(checkpoint, capsys):
    red = "\x1b[31m\x9b\x07"
    frame = pd.DataFrame({"text": [f"{red}the name {n}" for n in range(8)], "label": [f"{red}a", "b"] * 4})
    frame.to_json(f"{red}.jsonl", orient="records", lines=True)
    main(["score", checkpoint, f"the {red} name"])
    main(["fill", checkpoint, f"the {red} [MASK]"])
    main(["inspect", f"{red}.jsonl", "--model", checkpoint, "--cache-dir", "cache"])
    main(["cache", "--cache-dir", "cache"])
    main(["inspect", f"gone{red}.txt", "--model", checkpoint])

    learn = classifier_learner(ClassifierDataLoaders.from_df(frame, checkpoint, valid_pct=0.5))
    learn.dls.show_batch(), learn.show_results()
    shown = "".join(capsys.readouterr())
    assert shown.count(r"\x1b[31m") >= 5 and not set("\x1b\x9b\x07") & set(shown)
