"On the real torch_xla with its CPU backend. `make test-xla` runs this on 1 and on 8 devices."

import os
import signal
import subprocess
import sys

import pytest
import torch
from helpers import (
    TEXTS,
    UNSEEN,
    At,
    logged,
    same_weights,
    tiny_classifier,
    tiny_dls,
    tiny_learner,
    tiny_tagger,
    weights,
)
from transformers import AutoModelForMaskedLM

from fasthugs.devices import xla
from fasthugs.lm import Callback, FasthugsError, FasthugsWarning, mlm_learner
from tests.runs.test_run_control import Poison

VARIED = [text[: 10 + 2 * i] for i, text in enumerate(TEXTS[:60])]


def learner(tok, family="xlm-roberta", dropout=0.0, **options):
    return tiny_learner(tok, family, dropout, **{"texts": VARIED, "bs": 6, "max_seq_len": 32, **options})


@pytest.mark.parametrize(
    "installed, message",
    [
        ({"torch": "2.14.1"}, "not installed"),
        ({"torch": "2.14.1", "torch_xla": "2.9.0"}, "does not work with torch 2.14.1"),
    ],
)
def test_a_missing_or_mismatched_torch_xla_gets_a_sentence(tok, monkeypatch, installed, message):
    def version(name):
        if name not in installed:
            raise xla.PackageNotFoundError(name)
        return installed[name]

    monkeypatch.setattr(xla, "version", version)
    with pytest.raises(FasthugsError, match=f"{message}.*torch==2.9.1"):
        learner(tok).pretrain("run", device="xla")


@pytest.mark.xla
def test_importing_and_building_loaders_leave_the_runtime_alone(checkpoint, corpus):
    script = f"""
from fasthugs.lm import *
MLMDataLoaders.from_files({corpus!r}, {checkpoint!r}, device="xla").show_batch()
import torch_xla
assert not torch_xla._XLAC._xla_runtime_is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


@pytest.mark.xla
@pytest.mark.parametrize(
    "family, settings",
    [("xlm-roberta", {}), ("modernbert", {"accumulate": 2, "optimizer": "muon"}), ("distilbert", {})],
)
def test_the_loss_follows_the_cpus(tok, family, settings):
    sizes = {} if family == "xlm-roberta" else {"join": True, "max_seq_len": 12}  # one shape compiles sooner
    on_xla, on_cpu = learner(tok, family, **sizes), learner(tok, family, **sizes)
    on_xla.pretrain("xla", steps=12, lr=1e-2, device="xla", **settings)
    on_cpu.pretrain("cpu", steps=12, lr=1e-2, **settings)
    assert xla.start_xla().devices == int(os.environ["CPU_NUM_DEVICES"]) and on_xla.hf_model.device.type == "xla"
    for ours, expected in zip(logged("xla"), logged("cpu"), strict=True):
        for key in expected.keys() & {"tokens", "loss", "grad_norm", "valid_loss", "valid_accuracy"}:
            assert ours[key] == pytest.approx(expected[key], rel=1e-3)
    assert on_xla.hf_model.get_output_embeddings().weight is on_xla.hf_model.get_input_embeddings().weight
    assert same_weights(AutoModelForMaskedLM.from_pretrained("xla/model").state_dict(), weights(on_xla))
    assert on_xla.get_preds().answer.tolist() == on_cpu.get_preds().answer.tolist()


@pytest.mark.xla
@pytest.mark.parametrize("labelling, prune", [("class", 0.5), ("multi", None)])
def test_a_classifier_follows_the_cpus(tok, labelling, prune):
    on_xla, on_cpu = (tiny_classifier(tok, labelling, max_seq_len=6) for _ in range(2))
    on_xla.fit_run("xla", epochs=1, prune=prune, device="xla")
    on_cpu.fit_run("cpu", epochs=1, prune=prune)
    assert on_xla.hf_model.device.type == "xla" and on_xla.state.metrics == pytest.approx(
        on_cpu.state.metrics, rel=1e-3
    )
    torch.testing.assert_close(on_xla.get_preds(with_loss=True), on_cpu.get_preds(with_loss=True), atol=1e-3, rtol=0)


@pytest.mark.xla
def test_watching_changes_no_weight(tok):
    plain, learn, on_cpu = (learner(tok, "bert", 0.1, join=True, max_seq_len=12) for _ in range(3))
    first = on_cpu.test(UNSEEN[:9])[0]
    plain.pretrain("plain", steps=4, eval_every=2, device="xla")
    state = learn.pretrain("run", steps=4, eval_every=2, device="xla", watch={"other": UNSEEN[:9]})
    assert same_weights(weights(plain), weights(learn))
    assert state.first_metrics["valid_loss_other"] == pytest.approx(first, rel=1e-3)


@pytest.mark.xla
def test_a_tagger_follows_the_cpus(tok):
    on_xla, on_cpu = (tiny_tagger(tok, max_seq_len=6, bs=30) for _ in range(2))
    on_xla.fit_run("xla", epochs=1, device="xla")
    on_cpu.fit_run("cpu", epochs=1)
    assert on_xla.hf_model.device.type == "xla" and on_cpu.state.metrics["valid_f1"] > 0
    assert on_xla.state.metrics == pytest.approx(on_cpu.state.metrics, rel=1e-3)
    torch.testing.assert_close(on_xla.get_preds(), on_cpu.get_preds(), atol=1e-3, rtol=0)


class Counters(Callback):
    order, run_valid = 200, False

    def __init__(self):
        self.seen, self.shardings = [], set()

    def after_batch(self):
        import torch_xla
        import torch_xla.debug.metrics as metrics

        self.seen.append([(metrics.metric_data(name) or [0])[0] for name in ("CompileTime", "TransferFromDeviceTime")])
        self.fallbacks = metrics.executed_fallback_ops()
        self.shardings.add(torch_xla._XLAC._get_xla_sharding_spec(self.xb[0]))


@pytest.mark.xla
def test_no_more_compiling_no_fallback_and_no_sync(tok, monkeypatch):
    import torch_xla.debug.metrics as metrics

    monkeypatch.setattr("fasthugs.runs.reports.logs._FLUSH_SECONDS", float("inf"))
    learn, counters = learner(tok, dropout=0.1), Counters()
    metrics.clear_all()
    learn.pretrain("run", epochs=6, lr=1e-2, device="xla", precision="bf16", cbs=counters)
    epoch, (compiled, fetched) = len(learn.dls.train), zip(*counters.seen)
    assert compiled[2 * epoch] == compiled[-1] > 0
    assert set(counters.fallbacks) <= {"aten::_local_scalar_dense"}  # which is `.item()`, for the log
    # Not around an epoch's end, which validates and records, nor at the look for lasting NaNs.
    quiet = [step for step in range(2, len(fetched) + 1) if step % epoch > 1 and step % 10]
    assert all(fetched[step - 1] == fetched[step - 2] for step in quiet)
    assert {p.dtype for p in learn.hf_model.parameters()} == {torch.float32}
    assert os.environ["CPU_NUM_DEVICES"] == "1" or all("devices=[8,1]" in spec for spec in counters.shardings)
    losses = torch.tensor([record["loss"] for record in logged("run")[1:]])
    assert losses[-epoch:].mean() < losses[:epoch].mean() - 0.5


@pytest.mark.xla
def test_checkpoints_move_both_ways_and_saving_detaches_nothing(tok):
    calm = learner(tok)
    calm.pretrain("calm", steps=12, lr=1e-2)
    for stop, device in ((3, "cpu"), (9, "xla"), (99, "cpu")):
        learn = learner(tok)
        learn.pretrain(
            "run",
            steps=12,
            lr=1e-2,
            device=device,
            save_every=2,
            cbs=At(stop, lambda _: signal.raise_signal(signal.SIGINT)),
        )
    torch.testing.assert_close(weights(learn), weights(calm), atol=1e-3, rtol=0)


@pytest.mark.xla
def test_a_model_that_transformers_loaded_trains(checkpoint):
    learn = mlm_learner(tiny_dls(checkpoint, join=True), AutoModelForMaskedLM.from_pretrained(checkpoint))
    assert learn.pretrain("run", steps=1, device="xla").finished


@pytest.mark.xla
def test_a_non_finite_step_is_skipped_on_the_device(tok):
    seen = []
    with pytest.warns(FasthugsWarning, match="Step 2 was skipped"):
        cbs = [Poison({2}), *(At(step, lambda learn: seen.append(weights(learn))) for step in (1, 2, 3))]
        learner(tok, join=True).pretrain("run", steps=3, device="xla", cbs=cbs)
    assert same_weights(seen[0], seen[1]) and not same_weights(seen[1], seen[2])


@pytest.mark.xla
def test_the_check_runs_on_the_device_and_the_recorder_keeps_little_there(tok, monkeypatch):
    monkeypatch.setattr("fasthugs.devices.xla.XlaSteps.is_accelerator", True)
    learn, on_device = learner(tok, valid_pct=0), []
    count = At(23, lambda learn: on_device.extend(loss for loss in learn.recorder.losses if not loss.is_cpu))
    learn.pretrain("run", steps=24, device="xla", cbs=count)
    assert learn.model.checked and learn.model.encoder and len(on_device) == 2  # of the 22 recorded by then
