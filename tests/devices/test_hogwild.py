import multiprocessing
import os
import signal

import pytest
from helpers import At, logged, same_weights, tiny_learner, weights
from safetensors.torch import load_file

from fasthugs.lm import FasthugsError, Hogwild

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs fork")


def test_workers_train_the_shared_weights_on_every_batch(tok):
    learn, alone = tiny_learner(tok), tiny_learner(tok)
    learn.pretrain("run", steps=40, lr=1e-2, hogwild=2, eval_every=15)
    alone.pretrain("alone", steps=40, lr=1e-2, eval_every=15)
    records = logged("run")
    assert [record.get("tokens") for record in records] == [record.get("tokens") for record in logged("alone")]
    assert records[-1]["valid_loss"] == pytest.approx(logged("alone")[-1]["valid_loss"], abs=0.1)
    assert records[-1]["valid_loss"] < records[0]["valid_loss"] - 0.5 and not multiprocessing.active_children()
    assert max(state["step"] for state in learn.opt.opt.state.values()) in (39, 40)  # two may count at once
    assert load_file("run/model/model.safetensors").keys() <= weights(learn).keys()


def test_one_worker_at_a_constant_rate_is_plain_training(tok):
    learn, alone = (tiny_learner(tok, dropout=0.0) for _ in range(2))
    learn.fit(2, 1e-2, cbs=Hogwild(1))
    alone.fit(2, 1e-2)
    assert same_weights(weights(learn), weights(alone))


def test_a_dead_worker_is_an_error_and_the_run_resumes(tok):
    kill = At(6, lambda learn: os.kill(learn.hogwild.workers[1].pid, signal.SIGKILL))
    with pytest.raises(FasthugsError, match="worker 1 died"):
        tiny_learner(tok).pretrain("run", steps=30, hogwild=2, save_every=5, cbs=kill)
    assert not multiprocessing.active_children()
    assert tiny_learner(tok).pretrain("run", steps=30, hogwild=2).finished
    assert [record["step"] for record in logged("run")] == list(range(31))


def test_accumulation_is_refused(tok):
    with pytest.raises(FasthugsError, match="a step for each batch"):
        tiny_learner(tok).pretrain("run", hogwild=2, accumulate=2)
