"What goes wrong on GPUs, other systems and network file systems, with stand-ins for each."

import errno
import gc
import multiprocessing
import os
import stat
import subprocess
import sys
import weakref
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from helpers import ROOT, TEXTS, At, Watch, logged, same_weights, tiny_classifier, tiny_learner, tiny_tagger, weights
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from fasthugs.data import batching as workers
from fasthugs.hub import Hub
from fasthugs.lm import Callback, FasthugsError, FasthugsWarning, launch, load_pretrained
from fasthugs.model.fast import encoders
from fasthugs.train import optimizer, stepping
from fasthugs.train import placement as ranks
from fasthugs.train.placement import Placement, check_card
from fasthugs.train.precision import allowing_tf32
from tests.model.test_families import with_lively_weights

on_posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX")


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(Placement, "is_accelerator", True)


def test_the_check_of_a_sound_path_leaves_no_trace(tok, request):
    (unchecked := tiny_learner(tok)).pretrain("unchecked", steps=3)
    request.getfixturevalue("accelerator")
    (learn := tiny_learner(tok)).pretrain("checked", steps=3)
    assert len(learn.model.checked) == 2 and learn.model.encoder and same_weights(weights(learn), weights(unchecked))


def raising(x, *layers):
    torch.rand(3)
    raise RuntimeError("no kernel image is available")


def only_backwards(x, *layers, linear=encoders.linear):
    return (y := linear(x, *layers)) * 0.9 + y.detach() * 0.1


@pytest.mark.parametrize(
    "name, broken, message",
    [
        ("linear", raising, "it raised RuntimeError: no kernel image"),
        ("linear", lambda x, *layers, linear=encoders.linear: linear(x, *layers) * 1.1, "off by .* in the logits"),
        ("linear", only_backwards, "off by .* in the gradient"),
        ("dropout", lambda x, p: x * (torch.nan if p else 1), "NaN with dropout"),
    ],
)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_broken_kernel_gives_the_stock_run(tok, accelerator, monkeypatch, name, broken, message, precision):
    stock = with_lively_weights(tiny_learner(tok, learner={"fast": False}, valid_pct=0))
    stock.pretrain("stock", steps=3, precision=precision)
    monkeypatch.setattr(encoders, name, broken)
    with pytest.warns(FasthugsWarning, match=message) as said:
        (learn := with_lively_weights(tiny_learner(tok, valid_pct=0))).pretrain("run", steps=3, precision=precision)
    assert len([one for one in said if one.category is FasthugsWarning]) == 1
    assert same_weights(weights(learn), weights(stock))  # with dropout on


@pytest.mark.parametrize("make", [tiny_classifier, lambda tok: tiny_classifier(tok, "number"), tiny_tagger])
def test_the_check_covers_the_other_jobs_and_their_predictions(tok, accelerator, monkeypatch, make):
    with_lively_weights(make(tok)).fit(1)
    monkeypatch.setattr(encoders, "linear", raising)
    with pytest.warns(FasthugsWarning, match="stock forward pass is taken"):
        assert len(make(tok).get_preds()[0])


def test_fit_and_validation_take_the_devices_precision_unless_one_is_chosen(tok, checkpoint, monkeypatch):
    monkeypatch.setattr(Placement, "default_precision", staticmethod(lambda device: "bf16"))
    seen, learn = set(), tiny_learner(tok, texts=TEXTS[:9])

    def precision_of(work):
        seen.clear()
        work(Callback(after_pred=lambda cb: seen.add(cb.learn.model.autocast)))
        return seen.copy()

    assert (
        precision_of(lambda cb: learn.fit(1, cbs=cb))
        == precision_of(lambda cb: learn.validate(cbs=cb))
        == {torch.bfloat16}
    )
    assert precision_of(lambda cb: learn.to_fp16().fit(1, cbs=cb)) == {torch.float16}
    assert (
        precision_of(lambda cb: learn.to_fp32().fit(1, cbs=cb))
        == precision_of(lambda cb: learn.pretrain("run", cbs=cb))
        == {None}
    )
    exact = load_pretrained(checkpoint, precision="fp32")
    assert precision_of(lambda cb: exact.validate(dl=learn.dls.valid, cbs=cb)) == {None}


def test_clipping_and_skipping_do_without_a_kernel_that_ignores_them(tok, monkeypatch):
    def trained(name):
        poison = Callback(
            after_backward=lambda cb: cb.state.step == 1 and cb.hf_model.cls.predictions.bias.grad.fill_(torch.nan)
        )
        with pytest.warns(FasthugsWarning, match="Step 2 was skipped"):
            (learn := tiny_learner(tok)).pretrain(name, steps=3, clip=1e-4, cbs=poison)
        return weights(learn)

    usual, kernel = trained("usual"), torch._fused_adamw_
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *args, grad_scale, found_inf, **more: kernel(*args, **more))
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.12.1"))
    heeds = optimizer._kernel_heeds_scaling
    monkeypatch.setattr(optimizer, "_kernel_heeds_scaling", lambda device: heeds(torch.device("mps")))
    torch.testing.assert_close(trained("on-mps"), usual)


class Full(Callback):
    "Runs out of memory from step 3 on, in batches of more than `rows`."

    run_valid = False

    def __init__(self, rows):
        self.most = rows

    def after_loss(self):
        if self.learn.state.step >= 3 and len(self.xb[0]) > self.most:
            activation = torch.zeros(5)
            self.refs = weakref.ref(activation), weakref.ref(self.learn.live.batch.pred.features)
            raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(
    "first, then",
    [
        (({"bs": 16}, {}), ({"bs": 8}, {"accumulate": 2})),
        (({"bs": 15}, {"accumulate": 2}), ({"bs": 5}, {"accumulate": 6})),
        (({"bs": 16}, {"accumulate_tokens": 900}), ({"bs": 7}, {"accumulate_tokens": 900})),
        (({"max_tokens": 700}, {}), ({"max_tokens": 175}, {"accumulate": 4})),
    ],
)
def test_following_the_advice_on_memory_resumes_the_run(tok, first, then):
    def run(name, sizes, stepping, cbs=None):
        (learn := tiny_learner(tok, dropout=0.0, texts=TEXTS[:40], **sizes)).pretrain(
            name, epochs=2, save_every=2, cbs=cbs, **stepping
        )
        return learn

    with pytest.raises(FasthugsError, match="raise accumulate by the same factor") as kept:
        run("run", *first, cbs=(full := Full(rows=9)))
    gc.collect()
    assert kept.value.__cause__ and [ref() for ref in full.refs] == [None, None]
    resumed, calm = run("run", *then, cbs=Full(rows=9 if "bs" in then[0] else 15)), run("calm", *first)
    torch.testing.assert_close(weights(resumed), weights(calm), atol=1e-4, rtol=0)
    assert [record.get("tokens") for record in logged("run")] == [record.get("tokens") for record in logged("calm")]
    assert resumed.dls.train.parts == 1 and all(
        getattr(resumed.dls.train, name) == size for name, size in then[0].items()
    )


def test_a_smaller_step_is_still_refused(tok):
    tiny_learner(tok).pretrain("run", steps=1)
    with pytest.raises(FasthugsError, match="bs \\(was 16, now 4\\)"):
        tiny_learner(tok, bs=4).pretrain("run", steps=2, accumulate=2)


@pytest.mark.parametrize(
    "name, value",
    [(None, None), ("allow_tf32", True), ("allow_tf32", False), ("fp32_precision", "ieee"), ("fp32_precision", "tf32")],
)
def test_a_users_choice_of_tf32_is_kept_through_either_interface(name, value):
    matmul = torch.backends.cuda.matmul
    try:
        if name:
            setattr(matmul, name, value)
        before = matmul.fp32_precision
        with allowing_tf32():
            assert getattr(matmul, name) == value if name else matmul.allow_tf32 and matmul.fp32_precision == "tf32"
        assert matmul.fp32_precision == before
    finally:
        matmul.allow_tf32, matmul.fp32_precision = False, "none"


def test_the_look_for_lasting_nans_never_waits_for_the_newest_step(monkeypatch):
    events = []
    monkeypatch.setattr(torch.cuda, "Event", lambda: events.append(Mock()) or events[-1])
    monkeypatch.setattr(torch.cuda, "current_stream", Mock())
    look = stepping._LateLook()
    assert [look(torch.tensor(count), step) for count, step in ((4, 10), (14, 20), (24, 30))] == [
        (0, 10),
        (4, 10),
        (14, 20),
    ]
    assert [event.synchronize.called for event in events] == [True, True, False]


def test_a_card_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", Mock(side_effect=[(7, 5), (7, 0)]))
    check_card(torch.device("cuda"))
    with pytest.raises(FasthugsError, match="V100 has compute capability 7.0, .* needs 7.5"):
        check_card(torch.device("cuda"))


@pytest.mark.parametrize("has_nccl", [False, True])
def test_gpus_talk_through_nccl_only_where_it_exists_and_give_up_in_minutes(monkeypatch, has_nccl):
    dist = Mock(is_initialized=lambda: False, is_nccl_available=lambda: has_nccl, new_group=lambda **given: given)
    monkeypatch.setattr(ranks, "dist", dist)
    monkeypatch.setattr(ranks, "atexit", Mock())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    group = ranks._joined.__wrapped__().gpu_group
    assert ("nccl" in dist.init_process_group.call_args.args[0]) == (group["backend"] == "nccl") == has_nccl
    assert group["timeout"].total_seconds() <= 20 * 60


@pytest.mark.parametrize("fault", [[KeyboardInterrupt] * 2, [RuntimeError]])
def test_launch_leaves_no_rank_alive(monkeypatch, fault):
    context = Mock(processes=[Mock(), Mock()], join=Mock(side_effect=fault))
    monkeypatch.setattr(torch.multiprocessing, "start_processes", lambda *args, **kwargs: context)
    with pytest.raises(fault[0]):
        launch(print, processes=2)
    assert all(process.kill.called for process in context.processes)


@pytest.mark.slow
def test_spawned_workers_last_from_epoch_to_epoch_and_make_the_same_batches(tok, monkeypatch):
    def batches(learn, name):
        pids = Callback(after_batch=lambda cb: seen.update(child.pid for child in multiprocessing.active_children()))
        learn.pretrain(name, epochs=3, train_mlm_probability=0.4, cbs=[watch := Watch(), pids])
        return watch.seen

    seen, options = set(), {"texts": TEXTS[:20], "valid_pct": 0}
    alone, others = batches(tiny_learner(tok, **options), "alone"), seen.copy()
    monkeypatch.setattr(
        multiprocessing.context._default_context, "_actual_context", multiprocessing.get_context("spawn")
    )
    learn = tiny_learner(tok, num_workers=1, **options)
    assert workers.is_spawned() and batches(learn, "spawned") == alone and len(seen - others) == 1
    x, y = learn.dls.train.one_pass(9)[0]
    assert torch.equal(list(learn.dls.train.one_pass(9).starting_at())[0][1], y)  # at the usual rate again
    del learn
    gc.collect()
    assert not workers._waiting


@pytest.mark.slow
@on_posix
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_python_exits_while_workers_wait(checkpoint, corpus, method):
    script = f"""
import multiprocessing
from fasthugs.lm import MLMDataLoaders
multiprocessing.set_start_method({method!r})
dls = MLMDataLoaders.from_files({corpus!r}, {checkpoint!r}, num_workers=1)
list(dls.valid)
next(unfinished := iter(dls.train))
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=90).returncode == 0


@on_posix
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_run_starts_and_resumes_on_a_file_system_without_locks_or_folder_syncs(tok, monkeypatch, code):
    def fsync(descriptor, usual=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        usual(descriptor)

    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(code, os.strerror(code))))
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.warns(FasthugsWarning, match="has no locks"):
        stop = At(2, lambda learn: setattr(learn.state, "stop_reason", "interrupted"))
        tiny_learner(tok, cache_dir="cache").pretrain("run", steps=4, cbs=stop)
        Path("run/.lock").write_text("4711\nanother-machine\n")  # as a killed run's soft lock would be
        assert tiny_learner(tok, cache_dir="cache").pretrain("run", steps=4).finished
    assert [record["step"] for record in logged("run")] == list(range(5))


@pytest.mark.parametrize(
    "kind, status, message", [(GatedRepoError, 403, "accept its terms"), (HfHubHTTPError, 429, "wait a few")]
)
def test_a_gated_model_and_a_rate_limit_are_named(kind, status, message):
    def from_pretrained(*args, **kwargs):
        raise OSError("could not load") from kind("refused", response=Mock(status_code=status, headers={}))

    with pytest.raises(FasthugsError, match=message):
        Hub().load(Mock(from_pretrained=from_pretrained), "org/name", "model")


@pytest.mark.slow
@on_posix
def test_the_gpu_benchmark_runs_on_a_cpu():
    small = "--models bert-2x128 tiny --tokens 512 --rounds 1 --no-compile"
    command = [
        "make",
        "-C",
        ROOT,
        "bench-cuda",
        "DEVICE=cpu",
        f"BENCH_ARGS={small}",
        f"PYTHON={sys.executable}",
    ]
    printed = subprocess.check_output(command, text=True, timeout=400)
    assert printed.count("| fasthugs |") == 2 and printed.count("| Trainer") == 4
