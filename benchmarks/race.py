"One corpus, tokenizer and set of validation masks, on which recipes are raced against the clock."

import copy
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import BertConfig

from fasthugs.lm import Callback, MLMDataLoaders, mlm_learner, train_tokenizer

LENGTH, VOCAB_SIZE, OUR_TOKENS = 128, 8192, 2048


def bert_config() -> BertConfig:
    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 512}
    return BertConfig(**sizes, max_position_embeddings=LENGTH)


class Snapshots:
    "Copies of the weights at even times, validated after the run so that the clock counts training alone."

    def __init__(self, model, seconds: float, count: int) -> None:
        self.model, self.every, self.taken, self.began = model, seconds / count, [], time.perf_counter()

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.began

    def take(self, last: bool = False) -> None:
        if last or self.elapsed >= self.every * (len(self.taken) + 1):
            self.taken.append((self.elapsed, copy.deepcopy(self.model.state_dict())))

    def curve(self, judge) -> list[tuple[float, float]]:
        points = []
        for seconds, weights in self.taken:
            judge.hf_model.load_state_dict(weights)
            with judge.no_bar():
                points.append((round(seconds, 1), round(judge.validate()[0], 4)))
        return points


class Track:
    "Keeps the tokenizer and each finished run in the folder `out`, so that no run is made twice."

    def __init__(self, corpus: list[str], out: str) -> None:
        self.corpus, self.out, self.tok = corpus, Path(out), str(Path(out) / "tokenizer")
        if not Path(self.tok).exists():
            train_tokenizer(corpus, VOCAB_SIZE).save_pretrained(self.tok)

    def loaders(self, **options):
        options = {"max_seq_len": LENGTH, "dedupe": True, "valid_pct": 0.05, "device": "cpu"} | options
        return MLMDataLoaders.from_files(self.corpus, self.tok, **options)

    def kept(self, name: str, run, *args, **kwargs) -> dict:
        path = self.out / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(run(*args, **kwargs)))
        return json.loads(path.read_text())

    def ours(
        self, seconds: float, points: int = 1, model="tiny", change=None, data=None, steps=None, **settings
    ) -> dict:
        "`pretrain` for `seconds` or `steps`, with its defaults but for `data`, `settings` and `change(learn)`."
        judge, dls = mlm_learner(self.loaders(), model), self.loaders(**{"max_tokens": OUR_TOKENS} | (data or {}))
        dls.loaders[1] = dls.valid.new(dls.valid_ds.new_empty())
        snapshots = Snapshots(None, seconds, points)  # the clock starts before the tokens are counted
        learn = mlm_learner(dls, model)
        snapshots.model = learn.hf_model
        if change:
            change(learn)
        with TemporaryDirectory() as out:
            cbs = [Callback(after_step=lambda _: snapshots.take()), *settings.pop("cbs", ())]
            length = {"steps": steps} if steps else {"time_limit": seconds - snapshots.elapsed}
            state = learn.pretrain(out, cbs=cbs, **length, **settings)
        snapshots.take(last=True)
        return {"curve": snapshots.curve(judge), "steps": state.step, "params": learn.hf_model.num_parameters()}
