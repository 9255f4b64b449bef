"What earlier releases stored must keep opening. The files in `stored/` are never regenerated."

import shutil
from pathlib import Path

import pytest
import torch
from helpers import logged
from safetensors.torch import load_file
from transformers import AutoTokenizer

from fasthugs.cli.main import main
from fasthugs.text.store import TokenStore


@pytest.fixture(autouse=True)
def format_1(in_scratch_folder):
    shutil.copytree(Path(__file__).with_name("stored") / "format-1", ".", dirs_exist_ok=True)


def test_a_token_store_opens():
    store, tok = TokenStore("store"), AutoTokenizer.from_pretrained("model")
    assert len(store) == 40 and tok.decode(store.tokens[: store.offsets[1]]) == "the cat sees a dog"


def test_a_run_resumes_from_its_config_and_ends_as_it_would_have():
    assert main(["pretrain", "--config", "run/config.yml", "--out", "run", "--device", "cpu"]) == 0
    assert [record["step"] for record in logged("run")] == list(range(9))
    torch.testing.assert_close(
        load_file("run/model/model.safetensors"), load_file("expected.safetensors"), atol=1e-4, rtol=0
    )
