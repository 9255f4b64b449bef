"An objective from outside, the tutorial's, gets all that the built-in ones do."

import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from helpers import ROOT, At, logged, same_weights, tiny_config, tiny_dls, tiny_learner
from safetensors.torch import load_file

from fasthugs.lm import Batch, FasthugsError, Objective, Output, launch, objective_learner

TUTORIAL = ROOT / "nbs/tutorials/own_objective.ipynb"
CELLS = ["".join(cell["source"]) for cell in json.loads(TUTORIAL.read_text())["cells"] if cell["cell_type"] == "code"]
posix = pytest.mark.skipif(os.name == "nt", reason="needs fork and SIGKILL")


def electra(tok, dropout=0.1, **arguments):
    exec("\n".join(CELLS[:2]), tutorial := {"__name__": "tutorial"})
    dls = tiny_dls(tok, mask_token_prob=1, random_token_prob=0, bs=16)
    return objective_learner(dls, tutorial["ReplacedTokenDetection"](**arguments), tiny_config("electra", dropout))


def all_weights(learn):
    return {name: weight.detach().clone() for name, weight in learn.model.state_dict().items()}


def test_the_tutorial_is_short_and_uses_public_names_only():
    lines = "\n".join(CELLS).splitlines()
    assert len(lines) < 80 and [line for line in CELLS[0].splitlines() if "fasthugs" in line] == [
        "from fasthugs.lm import *"
    ]


@posix
def test_a_killed_run_resumes_to_the_same_weights(tok):
    def train(run, stop=None):
        learn = electra(tok)
        learn.fit_run(
            run, steps=14, save_every=3, eval_every=5, cbs=At(stop, lambda _: os.kill(os.getpid(), signal.SIGKILL))
        )
        return learn

    for stop in (2, 7, 11):
        (child := multiprocessing.get_context("fork").Process(target=train, args=("killed", stop))).start()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    start, calm = all_weights(electra(tok)), all_weights(train("calm"))
    assert same_weights(all_weights(train("killed")), calm)
    assert [record.get("valid_loss") for record in logged("killed")] == [r.get("valid_loss") for r in logged("calm")]
    name = "objective.generator.generator_predictions.dense.weight"
    assert not start[name].equal(calm[name])
    assert not any("generator" in name for name in load_file("calm/model/model.safetensors"))


def test_the_best_weights_include_the_objectives_own(tok):
    learn, seen = electra(tok), []

    def spoil(learn):
        seen.append(all_weights(learn))
        learn.hf_model.discriminator_predictions.dense_prediction.bias.data += 9

    assert (
        learn.fit_run(
            "run", steps=4, eval_every=2, cbs=[At(2, lambda _: seen.append(all_weights(learn))), At(3, spoil)]
        ).best_step
        == 2
    )
    assert same_weights(all_weights(learn), seen[0]) and not same_weights(seen[0], seen[1])


def test_its_arguments_belong_to_the_run_and_the_config_does_not_promise_it(tok):
    electra(tok).fit_run("run", steps=2)
    with pytest.raises(FasthugsError, match="generator_weight"):
        electra(tok, generator_weight=1.0).fit_run("run", steps=4)
    assert "the objective" in Path("run/config.yml").read_text().partition("format:")[0]


@posix
@pytest.mark.xdist_group("ranks")
@pytest.mark.slow
def test_it_runs_on_two_ranks(checkpoint, monkeypatch):
    def train(tok):
        from helpers import At

        from tests.train.test_own_objective import all_weights, electra

        for run, stops in (("calm", [99]), ("stopped", [3, 99])):
            for stop in stops:
                learn = electra(tok)
                learn.fit_run(run, epochs=2, cbs=At(stop, lambda _: signal.raise_signal(signal.SIGTERM)))
            torch.save(all_weights(learn), f"{run}-{learn.ranks.rank}.pt")

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launch(train, checkpoint, processes=2)
    first, *others = (torch.load(f"{run}-{rank}.pt") for run in ("calm", "stopped") for rank in (0, 1))
    assert len(electra(checkpoint).dls.train) % 2  # so that a rank was left without a batch
    assert all(same_weights(first, other) for other in others)
    assert logged("calm")[-1]["valid_loss"] < logged("calm")[0]["valid_loss"] - 0.1


class Distilled(Objective):
    def __init__(self, teacher):
        super().__init__()
        self.frozen["teacher"] = teacher

    def forward(self, model, batch):
        pred, taught = (net(batch.ids, batch.targets) for net in (model, self.frozen["teacher"]))
        return Output(pred, extra_loss=torch.nn.functional.mse_loss(pred, taught))


def test_a_frozen_module_is_used_but_neither_trained_nor_saved(tok):
    teacher = tiny_learner(tok, seed=1).model
    before, learn = (
        all_weights(tiny_learner(tok, seed=1)),
        objective_learner(tiny_dls(tok), Distilled(teacher), tiny_config()),
    )
    learn.fit_run("run", steps=2)
    assert same_weights(teacher.state_dict(), before) and not teacher.training
    assert json.loads(Path("run/checkpoints/step-00000002/state.json").read_text())["objective"] == {}
    other = objective_learner(tiny_dls(tok), Distilled(tiny_learner(tok, seed=2).model), tiny_config())
    with pytest.raises(FasthugsError, match="objective's modules"):
        other.fit_run("run", steps=4)


def test_mistakes_in_an_objective_are_named(tok):
    with pytest.raises(FasthugsError, match="instance"):
        objective_learner(tiny_dls(tok), Objective, tiny_config())
    with pytest.raises(FasthugsError, match="1 answers for 2 scored"):
        Batch.of(torch.ones(1, 2).long(), torch.ones(1, 2).bool(), torch.ones(1), pad_id=0)
