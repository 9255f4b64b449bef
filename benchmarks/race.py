"One corpus, tokenizer and test text, on which recipes from scratch are compared."

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import machine, require_finished

import fasthugs
from fasthugs.lm import PRESETS, Callback, MLMDataLoaders, mlm_learner, train_tokenizer
from fasthugs.text.reading.files import find_files

LENGTH, VOCAB_SIZE = 128, 8192


@dataclass(frozen=True)
class Trial:
    "A preset's defaults, but for these."

    preset: str = "tiny"
    data: dict = field(default_factory=dict)  # for the loaders
    learner: dict = field(default_factory=dict)  # for `mlm_learner`
    run: dict = field(default_factory=dict)  # for `pretrain`
    change: Callable | None = None  # is given the new learner


class StepClock(Callback):
    "When each step ended, and how long the optimizer took over it."

    run_valid = False

    def __init__(self) -> None:
        self.ends, self.in_optimizer = [], []

    def before_step(self) -> None:
        self.began = time.perf_counter()

    def after_step(self) -> None:
        self.ends.append(time.perf_counter())
        self.in_optimizer.append(self.ends[-1] - self.began)


class Track:
    "Keeps the tokenizer and each finished run in the folder `out`, so that no run is made twice."

    def __init__(self, corpus: str, test: str, out: str) -> None:
        self.corpus, self.test, self.out, self.tok = corpus, test, Path(out), str(Path(out) / "tokenizer")
        train_tokenizer([corpus], VOCAB_SIZE, keep_in=self.tok)

    def kept(self, settings: dict, run: Callable[[], dict]) -> dict:
        "What `run()` gives, from an earlier call if that had the same `settings`, text, machine and code."
        files = [
            *sorted(Path(__file__).parent.glob("*.py")),
            *sorted(Path(fasthugs.__file__).parent.rglob("*.py")),
            *find_files([self.corpus, self.test]),
        ]
        key = hashlib.sha256(json.dumps([settings, machine(), torch.get_num_threads()], sort_keys=True).encode())
        for file in (*files, Path(self.tok) / "tokenizer.json"):
            key.update(file.read_bytes())
        if not (path := self.out / f"{key.hexdigest()[:16]}.json").exists():
            path.write_text(json.dumps({"settings": settings, **run()}))
        return json.loads(path.read_text())

    def judged(self, model, keep_as: str | None = None) -> float:
        "The loss on the test text, under the same masks for every model."
        learn = mlm_learner(MLMDataLoaders.from_files(self.test, self.tok, max_seq_len=LENGTH, valid_pct=0), model)
        if keep_as:
            learn.save_pretrained(self.out / keep_as)
        with learn.no_bar():
            return learn.test(self.test)[0]

    def trained(self, trial: Trial, seed: int = 42, steps: int | None = None, seconds: float | None = None, cbs=()):
        "The model, its steps and its seconds, which include making the first weights and the export."
        sizes = PRESETS[trial.preset].sizes() | trial.data
        dls = MLMDataLoaders.from_files(self.corpus, self.tok, valid_pct=0, seed=seed, device="cpu", **sizes)
        began = time.perf_counter()
        learn = mlm_learner(dls, **{"model": trial.preset} | trial.learner)
        learn.say = lambda message: None
        if trial.change:
            trial.change(learn)
        length = {"steps": steps} if steps else {"time_limit": seconds - (time.perf_counter() - began)}
        with TemporaryDirectory() as out, learn.no_bar():
            state = learn.pretrain(out, cbs=list(cbs), **length, **trial.run)
        require_finished(state)
        return learn.hf_model, state.step, round(time.perf_counter() - began, 1)

    def pace(self, trial: Trial, steps: int) -> dict:
        "Seconds for a step, the optimizer's share of those, and the seconds outside the steps. Run nothing beside it."
        *_, seconds = self.trained(trial, steps=steps + 1, cbs=[clock := StepClock()])
        step = float(np.diff(clock.ends).mean())
        return {"step": step, "optimizer": np.mean(clock.in_optimizer[1:]) / step, "rest": seconds - step * (steps + 1)}
