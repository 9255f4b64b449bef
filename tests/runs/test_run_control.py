import math
import time
from pathlib import Path

import pytest
import torch
import yaml
from fastai.optimizer import Adam
from helpers import TEXTS, At, Watch, logged, same_weights, tiny_learner, weights
from safetensors.torch import load_file

from fasthugs.lm import Callback, FasthugsError, FasthugsWarning, TokenAccumulation


class Gradients(Callback):
    order, run_valid = 11, False

    def __init__(self):
        self.seen = []

    def before_step(self):
        self.seen.append(torch.cat([p.grad.flatten() for p in self.hf_model.parameters()]))


def test_four_times_two_rows_equal_one_times_eight(tok):
    texts, results = [text[: 15 * (i + 1)] for i, text in enumerate(TEXTS[:8])], []
    for name, bs, settings in [
        ("whole", 8, {}),
        ("parts", 2, {"accumulate": 4}),
        ("tokens", 1, {"accumulate_tokens": 9999}),
    ]:
        learn, gradients = tiny_learner(tok, dropout=0.0, texts=texts, bs=bs, valid_pct=0, max_seq_len=64), Gradients()
        learn.pretrain(name, steps=2, cbs=gradients, **settings)
        results.append((torch.stack(gradients.seen), [record["loss"] for record in logged(name)]))
    for gradients, losses in results[1:]:
        torch.testing.assert_close(gradients, results[0][0], atol=1e-6, rtol=1e-4)
        assert losses == pytest.approx(results[0][1], rel=1e-6)


def test_steps_by_tokens_and_none_across_an_epoch(tok):
    learn = tiny_learner(tok)
    learn.pretrain("run", steps=3, accumulate_tokens=1000)
    totals = [0, *(record["tokens"] for record in logged("run")[1:])]
    assert all(1000 <= b - a < 1000 + 16 * 48 for a, b in zip(totals, totals[1:]))
    learn.fit(2, cbs=TokenAccumulation(len(learn.dls.train) - 1))
    assert learn.state.step == 4 and all(p.grad is None for p in learn.hf_model.parameters())


@pytest.mark.parametrize("learner", [{}, {"opt_func": Adam}])
def test_clipping_is_torchs(tok, learner):
    class TorchClip(Callback):
        def before_step(self):
            torch.nn.utils.clip_grad_norm_(self.hf_model.parameters(), 0.05)

    ours, reference, unclipped = (tiny_learner(tok, learner=learner) for _ in range(3))
    ours.pretrain("ours", steps=5, lr=1e-2, clip=0.05)
    reference.pretrain("reference", steps=5, lr=1e-2, clip=0, cbs=TorchClip)
    unclipped.pretrain("unclipped", steps=5, lr=1e-2, clip=0)
    torch.testing.assert_close(weights(ours), weights(reference), atol=1e-5, rtol=0)
    assert not same_weights(weights(ours), weights(unclipped)) and logged("ours")[1]["grad_norm"] > 0.05


class Poison(Callback):
    run_valid = False

    def __init__(self, steps):
        self.poisoned = steps

    def after_pred(self):
        if self.state.step + 1 in self.poisoned:
            self.learn.pred = self.pred * math.nan


@pytest.mark.parametrize("learner", [{}, {"opt_func": Adam}])
def test_a_non_finite_step_never_reaches_the_weights(tok, learner):
    seen = []
    with pytest.warns(FasthugsWarning, match="Step 3 was skipped"):
        cbs = [Poison({3}), *(At(step, lambda learn: seen.append(weights(learn))) for step in (2, 3, 4))]
        assert tiny_learner(tok, learner=learner).pretrain("run", steps=5, cbs=cbs).finished
    assert same_weights(seen[0], seen[1]) and not same_weights(seen[1], seen[2])
    assert [record["loss"] is None for record in logged("run")[1:]] == [False, False, True, False, False]


@pytest.mark.filterwarnings("ignore:Step 4 was skipped")
def test_a_lasting_non_finite_loss_stops_the_run(tok):
    with pytest.raises(FasthugsError, match="not finite.*from step 4 "):
        tiny_learner(tok).pretrain("run", steps=99, save_every=5, cbs=Poison(range(4, 99)))
    files = list(Path("run").glob("checkpoints/*/*.safetensors"))
    assert files and all(tensor.isfinite().all() for file in files for tensor in load_file(file).values())


def test_patience_stops_and_the_best_weights_come_back(tok):
    def spoil(learn):
        learn.hf_model.cls.predictions.bias.data[-1] += 9

    learn = tiny_learner(tok)
    state = learn.pretrain("run", steps=99, lr=1e-2, eval_every=2, patience=3, save_every=1, keep=2, cbs=At(7, spoil))
    assert (state.stop_reason, state.step, state.best_step, state.stale_evaluations) == ("patience", 12, 6, 3)
    assert learn.validate()[0] == pytest.approx(state.best_metric) == logged("run")[6]["valid_loss"]
    assert load_file("run/model/model.safetensors")["cls.predictions.bias"][-1] < 1
    assert sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir()) == [6, 11, 12]


@pytest.fixture
def clock(monkeypatch):
    "A clock that only moves when a batch is run: a second for each."
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    class Tick(Callback):
        def after_pred(self):
            now[0] += 1

    return now, Tick


def test_a_time_limit_alone_carries_the_schedule(tok, clock):
    now, tick = clock
    state = tiny_learner(tok).pretrain(
        "run", time_limit="1m", schedule="linear", save_minutes=0.25, keep=9, eval_every=99, cbs=tick
    )
    rates = [record["lr"] for record in logged("run")[1:]]
    assert state.stop_reason == "time" and 55 <= now[0] <= 60
    assert max(rates) > 4.5e-4 and rates[-1] < 0.05 * max(rates) and len(list(Path("run/checkpoints").iterdir())) == 4
    assert (
        tiny_learner(tok).pretrain("run", time_limit=90, schedule="linear", cbs=tick).step > state.step and now[0] <= 90
    )


def test_a_time_limit_beside_steps_pauses(tok, clock):
    calm, states = tiny_learner(tok), []
    calm.pretrain("calm", steps=30)
    while not (states and states[-1].finished):
        learn = tiny_learner(tok)
        states.append(learn.pretrain("run", steps=30, time_limit=20, cbs=clock[1]))
        assert Path("run/model/config.json").exists()
    assert states[0].stop_reason == "paused" and same_weights(weights(learn), weights(calm))


def test_waiting_for_data_gets_a_hint(tok, clock, capsys):
    def slowly(draw):
        clock[0][0] += 3
        return draw.noise()

    tiny_learner(tok, strategy=slowly).pretrain("run", steps=4, cbs=clock[1])
    assert (
        logged("run")[2]["data_wait"] == 0.75 and "75% of the time goes to waiting for data" in capsys.readouterr().out
    )


def test_the_log_the_plot_and_the_card(tok):
    learn, watch = tiny_learner(tok), Watch()
    learn.pretrain("run", steps=6, eval_every=4, tensorboard=True, cbs=watch)
    records = logged("run")
    assert {"loss", "lr", "grad_norm", "accuracy", "tokens_per_second", "time_left", "data_wait"} <= records[1].keys()
    assert [record["step"] for record in records if "valid_loss" in record] == [0, 4, 6]
    assert records[-1]["tokens"] == sum(token != 0 for x, _ in watch.seen for row in x for token in row)
    assert Path("run/loss.png").stat().st_size and list(Path("run/tensorboard").iterdir())
    assert yaml.safe_load(Path("run/config.yml").read_text())["schedule"] == "wsd"
    assert all(
        fact in Path("run/model/README.md").read_text() for fact in ("| steps | 6 |", "valid_loss", "| transformers |")
    )
    assert len(learn.recorder.plot_loss(skip_start=0).lines[-1].get_xdata()) == 3
    learn.pretrain("plain", steps=1, train_metrics=False)
    assert "accuracy" not in logged("plain")[1]


def test_label_smoothing_leaves_the_reported_loss_plain(tok):
    for name, smoothing in (("plain", 0), ("smooth", 0.5)):
        tiny_learner(tok).pretrain(name, steps=2, lr=1e-2, label_smoothing=smoothing)
    plain, smooth = logged("plain"), logged("smooth")
    assert plain[0] == pytest.approx(smooth[0], rel=1e-5) and plain[1]["loss"] == pytest.approx(
        smooth[1]["loss"], rel=1e-6
    )
    assert plain[1]["grad_norm"] != pytest.approx(smooth[1]["grad_norm"], rel=0.05)


def test_gradient_checkpointing_changes_no_weight(tok):
    plain, recomputed = tiny_learner(tok), tiny_learner(tok)
    plain.pretrain("plain", steps=4)
    recomputed.pretrain("recomputed", steps=4, gradient_checkpointing=True)
    torch.testing.assert_close(weights(plain), weights(recomputed), atol=1e-6, rtol=0)


def test_held_out_masks_follow_the_seed(tok, corpus):
    learn = tiny_learner(tok)
    assert list(learn.test(corpus)) == pytest.approx(list(learn.test(TEXTS[::-1], bs=5)), rel=1e-5)
    assert learn.test(corpus, seed=1) == learn.test(corpus, seed=1) != learn.test(corpus)


def test_out_of_memory_names_the_setting(tok):
    with pytest.raises(FasthugsError, match=r"lower max_tokens \(now 400\)"):
        tiny_learner(tok, max_tokens=400).pretrain("run", cbs=At(1, lambda _: torch.empty(1 << 58)))


@pytest.mark.parametrize(
    "settings",
    [
        {"steps": 0},
        {"lr": -1},
        {"schedule": "cos"},
        {"time_limit": "soon"},
        {"device": "tpu:9"},
        {"precision": "int8"},
        {"setps": 1},
    ],
)
def test_bad_settings_are_named(tok, settings):
    with pytest.raises(FasthugsError, match=next(iter(settings))):
        tiny_learner(tok).pretrain("run", **settings)
    assert not Path("run").exists()
