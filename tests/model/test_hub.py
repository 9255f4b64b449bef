import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from helpers import TEXTS, same_weights, tiny_config, tiny_dls, tiny_learner, weights
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification, BertForPreTraining

from fasthugs.hub import Hub
from fasthugs.lm import FasthugsError, FasthugsWarning, MLMDataLoaders, mlm_learner


def test_the_pooler_is_kept_and_half_precision_is_widened(tok):
    original = BertForPreTraining(tiny_config(vocab_size=len(tok))).half()
    original.save_pretrained("base"), tok.save_pretrained("base")
    learn = mlm_learner(tiny_dls("base"))
    assert learn.hf_model.dtype == torch.float32
    classifier = AutoModelForSequenceClassification.from_pretrained(learn.save_pretrained("out"))
    assert torch.equal(classifier.bert.pooler.dense.weight, original.bert.pooler.dense.weight.float())


def test_a_random_head_is_announced(tok):
    AutoModel.from_config(tiny_config(vocab_size=len(tok))).save_pretrained("headless")
    with pytest.warns(FasthugsWarning, match="start at random.*cls.predictions"):
        mlm_learner(tiny_dls(tok), "headless")


def test_only_our_own_folders_are_written_to(checkpoint):
    learn = mlm_learner(tiny_dls(checkpoint))
    Path("theirs").mkdir()
    Path("theirs/config.json").write_text("mine")
    for write in (learn.save_pretrained, learn.pretrain):
        with pytest.raises(FasthugsError, match="not empty"):
            write("theirs")
    assert [path.read_text() for path in Path("theirs").iterdir()] == ["mine"]
    (learn.save_pretrained("ours") / "notes.txt").write_text("mine")
    assert (learn.save_pretrained("ours") / "notes.txt").exists()
    assert checkpoint not in Path("ours/README.md").read_text()


def test_hub_options_are_passed_through(checkpoint, monkeypatch):
    calls, load = [], Hub.load
    monkeypatch.setattr(Hub, "load", lambda self, *args, **kwargs: calls.append(self) or load(self, *args, **kwargs))
    mlm_learner(tiny_dls(checkpoint, revision="v1", token="secret"))
    assert len(calls) >= 2 and set(calls) == {Hub("v1", "secret", trust_remote_code=False)}


def test_remote_code_is_off_by_default(tok):
    Path("custom").mkdir()
    Path("custom/config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}})
    )
    Path("custom/code.py").write_text("open('ran', 'w').close()")
    with pytest.raises(FasthugsError, match="trust_remote_code"):
        mlm_learner(tiny_dls(tok), "custom")
    assert not Path("ran").exists()


class StandInHub(BaseHTTPRequestHandler):
    "The three calls of an upload. It takes every file inline."

    def do_POST(self):
        body, address = (
            self.rfile.read(int(self.headers["Content-Length"])),
            f"http://127.0.0.1:{self.server.server_port}",
        )
        answer = {"url": f"{address}/me/model"}
        if "/preupload/" in self.path:
            answer = {
                "files": [
                    {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for file in json.loads(body)["files"]
                ]
            }
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files = {file["path"]: base64.b64decode(file["content"]) for file in files}
            answer = {"commitUrl": f"{address}/me/model/commit/1", "commitOid": "1"}
        self.send_response(200 if self.headers["Authorization"] == "Bearer good" else 401)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def test_push_to_hub(tok, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    learn = tiny_learner(tok)
    with ThreadingHTTPServer(("127.0.0.1", 0), StandInHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        try:
            assert learn.push_to_hub("me/model", token="good", endpoint=endpoint) == f"{endpoint}/me/model"
            with pytest.raises(FasthugsError, match="token"):
                learn.push_to_hub("me/model", token="bad", endpoint=endpoint)
        finally:
            server.shutdown()
    for name, content in server.files.items():
        Path(name).write_bytes(content)
    assert {"README.md", "tokenizer.json"} <= server.files.keys()
    assert b'\nmodel = "me/model"\n' in server.files["README.md"]
    assert same_weights(AutoModelForMaskedLM.from_pretrained(".").state_dict(), weights(learn))


@pytest.mark.download
def test_a_real_checkpoint_adapts():
    learn = mlm_learner(
        MLMDataLoaders.from_texts(TEXTS, "google/bert_uncased_L-2_H-128_A-2", max_seq_len=64, valid_pct=0.2)
    )
    assert "the" in learn.fill_mask("He opened [MASK] door.")["token"].tolist()
    before = learn.validate()[0]
    learn.pretrain("run", steps=16, lr=5e-4)
    assert learn.validate()[0] < before - 0.1
    assert "bert.pooler.dense.weight" in load_file("run/model/model.safetensors")
