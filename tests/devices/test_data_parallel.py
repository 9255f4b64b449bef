import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ranks
import torch
from helpers import logged, same_weights, tiny_learner, weights
from safetensors.torch import load_file

from fasthugs.cli.main import main
from fasthugs.lm import FasthugsError, launch, list_cache

pytestmark = [pytest.mark.xdist_group("ranks"), pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]


@pytest.fixture(scope="module", autouse=True)
def gloo_on_loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="module")
def two_ranks(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    result = subprocess.run(
        [*TORCHRUN, "--nproc-per-node", "2", *on_loopback(), ranks.__file__, checkpoint],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=150,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return [torch.load(folder / f"rank-{rank}.pt") for rank in (0, 1)], folder, result.stdout


@pytest.mark.slow
def test_two_ranks_find_one_best_model(two_ranks):
    (first, second), folder, _ = two_ranks
    assert first["best"] == second["best"] and first["best"]["compared_on"] == "108 texts in 2 folds"
    assert [path.name for path in (folder / "best").iterdir() if path.is_dir()] == ["model"]


@pytest.mark.parametrize("name", ranks.TWINS)
@pytest.mark.slow
def test_two_ranks_give_the_weights_of_accumulating_two(checkpoint, two_ranks, name):
    (first, second), folder, _ = two_ranks
    alone = ranks.twin(checkpoint, name, ranks=1)
    assert (alone.dls.train.max_tokens or len(alone.dls.train) % 2) and same_weights(first[name], second[name])
    torch.testing.assert_close(first[name], weights(alone), atol=2e-4, rtol=0)
    for together, single in zip(logged(folder / f"{name}-2"), logged(f"{name}-1"), strict=True):
        for key in single.keys() & {"step", "tokens", "lr", "loss", "accuracy", "grad_norm", "valid_loss"}:
            assert together[key] == pytest.approx(single[key], rel=1e-4)


def test_a_tagger_on_two_ranks_is_that_of_one(checkpoint, two_ranks):
    alone = ranks.tagger(checkpoint, ranks=1)
    for found in two_ranks[0]:
        torch.testing.assert_close(found["tagger"], alone, atol=1e-4, rtol=0)


def test_two_ranks_watch_as_one_does_and_it_changes_no_weight(checkpoint, two_ranks):
    alone = ranks.watching(checkpoint, ranks=1)
    for found in two_ranks[0]:
        torch.testing.assert_close(found["watching"], alone, atol=0, rtol=1e-4)
        assert same_weights(found["watched"][2], found["calm"][2])
    assert alone[0] == 4 and len((two_ranks[1] / "log-2.csv").read_text().splitlines()) == 4


def test_only_one_rank_reports_to_a_tracker(two_ranks):
    assert len(list(two_ranks[1].glob("watched/tensorboard/*"))) == 1


def test_classifiers_on_two_ranks_are_those_of_one(checkpoint, two_ranks):
    alone = ranks.classifiers(checkpoint, ranks=1)
    for found in two_ranks[0]:
        torch.testing.assert_close(found["classifiers"], alone, atol=1e-4, rtol=0)


def test_batches_are_disjoint_and_balanced_and_reduced_once_a_step(two_ranks):
    (first, second), _, _ = two_ranks
    assert len(first["batches"]) == len(second["batches"]) and not any(
        batch in second["batches"] for batch in first["batches"]
    )
    tokens = torch.tensor(
        [[sum(token != 0 for row in x for token in row) for x, _ in found["batches"]] for found in (first, second)]
    )
    tokens = tokens[:, tokens.all(0)]  # but for each epoch's odd batch
    assert tokens.amax(0).sum() < 1.1 * tokens.sum() / 2  # the slower rank sets the pace
    assert first["reductions"] == 7


def test_validation_is_that_of_one_process(checkpoint, two_ranks):
    for found in two_ranks[0]:
        for together, alone in zip(found["validations"], ranks.validations(checkpoint)):
            assert together == pytest.approx(alone, rel=1e-5)


def test_all_ranks_stop_together_and_one_prints(two_ranks):
    (first, second), _, printed = two_ranks
    for name, reason in (("signal", "terminated"), ("time", "time"), ("patience", "patience"), ("resumed", "steps")):
        assert (
            first[name][:2] == second[name][:2]
            and first[name][0] == reason
            and same_weights(first[name][2], second[name][2])
        )
    assert same_weights(first["resumed"][2], first["calm"][2])  # with dropout on
    assert first["nan"] == second["nan"] and "not finite" in first["nan"]
    assert first["refused"] == second["refused"] and "lr" in first["refused"]
    assert same_weights(first["fit"][0], second["fit"][0]) and first["fit"][1] == second["fit"][1]
    assert printed.count("Resuming") == printed.count("train_loss") == 1


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_one_process_resumes_it(checkpoint, capsys):
    def train(tok):
        from helpers import At, tiny_learner

        die = At(7, lambda learn: learn.ranks.rank and os.kill(os.getpid(), signal.SIGKILL))
        tiny_learner(tok, dropout=0.0).pretrain("run", steps=12, save_every=5, cbs=die)

    with pytest.raises((FasthugsError, torch.multiprocessing.ProcessRaisedException), match="Rank 1 died|lost contact"):
        launch(train, checkpoint, processes=2)
    resumed, calm = (tiny_learner(checkpoint, dropout=0.0) for _ in range(2))
    resumed.pretrain("run", steps=12, accumulate=2)
    assert "Resuming" in capsys.readouterr().out
    calm.pretrain("calm", steps=12, accumulate=2)
    torch.testing.assert_close(weights(resumed), weights(calm), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_two_nodes_resume_one_process_without_sharing_a_folder(checkpoint, corpus):
    flags = [
        "pretrain",
        corpus,
        "--model",
        checkpoint,
        "--out",
        "run",
        "--cache-dir",
        str(Path("cache").resolve()),
        "--steps",
    ]
    assert main([*flags, "2", "--cache-dir", "another", "--accumulate", "2"]) == 0
    Path("elsewhere").mkdir()
    node = [*TORCHRUN, "--nnodes", "2", "--nproc-per-node", "1", *on_loopback(), "--node-rank"]
    nodes = [
        subprocess.Popen(
            [*node, str(rank), "-m", "fasthugs", *flags, "6"], cwd=folder, stdout=subprocess.PIPE, text=True
        )
        for rank, folder in enumerate([".", "elsewhere"])
    ]
    printed = [process.communicate(timeout=150)[0] for process in nodes]
    printed = [re.sub(r"\[Gloo\].*\n", "", text) for text in printed]  # torch 2.9 greets on every rank
    assert (
        [process.returncode for process in nodes] == [0, 0]
        and "Extending the finished run" in printed[0]
        and printed[1] == ""
    )
    assert [record["step"] for record in logged("run")] == list(range(7)) and load_file("run/model/model.safetensors")
    assert len(list_cache("cache")) == 1 and not list(Path("elsewhere").iterdir())


@pytest.mark.slow
def test_accelerate_launch(checkpoint, corpus):
    _, address, _, port = on_loopback()
    launcher = [
        sys.executable,
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_ip",
        address,
        "--main_process_port",
        port,
    ]
    printed = subprocess.check_output(
        [*launcher, "-m", "fasthugs", "pretrain", corpus, "--model", checkpoint, "--out", "run", "--steps", "2"],
        text=True,
        timeout=150,
    )
    assert "2 ranks on" in printed and Path("run/model/config.json").exists()
