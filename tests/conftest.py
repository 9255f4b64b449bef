import os
from pathlib import Path

import pytest
import torch
from helpers import TEXTS, tiny_learner
from hypothesis import HealthCheck, settings
from transformers import PreTrainedTokenizerFast

from fasthugs.model.fast.kernels import has_fast_bf16
from fasthugs.train import placement

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

KINDS = ["wordpiece", "bpe", "unigram"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("xla") and "PJRT_DEVICE" not in os.environ:
            item.add_marker(pytest.mark.skip(reason="run by `make test-xla`"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["FASTHUGS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(scope="session", autouse=True)
def as_on_a_cpu_without_bf16():
    "The default precision depends on the processor, and the tests' tolerances must not. See `with_bf16`."
    has_fast_bf16(torch.device("cpu"))  # oneDNN reads the variable once, so this process keeps its kernels
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
        patch.setattr(placement, "has_fast_bf16", lambda device: device.type != "cpu" and has_fast_bf16(device))
        yield


@pytest.fixture
def with_bf16(monkeypatch):
    "The defaults of a processor that has bf16."
    monkeypatch.setattr(placement, "has_fast_bf16", lambda device: True)
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA")


@pytest.fixture
def as_if_flash(monkeypatch):
    "The packed layout on a CPU, through a plain loop with the documented meaning of the flash operator."

    def flash(query, key, value, edges, _, longest, __, p, causal, debug, window_size_left, window_size_right):
        assert edges.dtype == torch.int32 and edges[-1] == len(query)
        assert 0 <= edges.diff().min() <= longest >= edges.diff().max()
        mixed, lengths = [], [length for length in edges.diff().tolist() if length]
        for q, k, v in zip(*(part.transpose(0, 1).split(lengths, 1) for part in (query, key, value))):
            ahead = torch.arange(q.shape[1]) - torch.arange(q.shape[1])[:, None]
            near = None if window_size_left < 0 else (ahead >= -window_size_left) & (ahead <= window_size_right)
            mixed.append(torch.nn.functional.scaled_dot_product_attention(q, k, v, near, p))
        sizes.append(len(query))
        return (torch.cat(mixed, 1).transpose(0, 1),)

    sizes = []
    for module in ("objective", "pace"):
        monkeypatch.setattr(f"fasthugs.train.{module}.has_flash_attention", lambda device: True)
    monkeypatch.setattr("fasthugs.model.fast.layouts.suits_flash_attention", lambda device, width: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash)
    return sizes


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def seeded_dropout():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tokenizers():
    "`train_tokenizer` on `TEXTS` and a little Chinese, Thai and Hindi. Stored, as training is not repeatable."
    specials = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    folder = Path(__file__).with_name("vocabularies")
    return {kind: PreTrainedTokenizerFast(tokenizer_file=str(folder / f"{kind}.json"), **specials) for kind in KINDS}


@pytest.fixture(scope="session")
def tok(tokenizers):
    return tokenizers["wordpiece"]


@pytest.fixture(params=KINDS, scope="session")
def any_tok(request, tokenizers):
    return tokenizers[request.param]


@pytest.fixture(scope="session")
def checkpoint(tok, tmp_path_factory):
    "A folder with a tiny BERT and its tokenizer."
    return str(tiny_learner(tok).save_pretrained(tmp_path_factory.mktemp("checkpoint")))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(TEXTS), encoding="utf-8")
    return str(path)
