import os

import pytest
import torch
from helpers import TEXTS, tiny_learner
from hypothesis import HealthCheck, settings

from fasthugs.lm import train_tokenizer

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

KINDS = ["wordpiece", "bpe", "unigram"]
OTHER_SCRIPTS = ["我们今天在图书馆里读了很多有意思的书。", "วันนี้เราอ่านหนังสือที่น่าสนใจหลายเล่มในห้องสมุด", "किताब में लिखा है"]


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))
        if item.get_closest_marker("xla") and "PJRT_DEVICE" not in os.environ:
            item.add_marker(pytest.mark.skip(reason="run by `make test-xla`"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["FASTHUGS_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def tokenizers():
    return {kind: train_tokenizer([*TEXTS, *OTHER_SCRIPTS, "<s> [] /"], 600, kind=kind) for kind in KINDS}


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
