"One corpus, tokenizer and set of validation masks, on which recipes are raced against the clock."

import copy
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from contenders import Job, peer_rows, peer_trainer
from transformers import BertConfig, DataCollatorForLanguageModeling, TrainerCallback

from fasthugs.lm import Callback, MLMDataLoaders, mlm_learner, read_documents, train_tokenizer
from fasthugs.train.schedule import lr_factor

LENGTH, VOCAB_SIZE, PEER_TOKENS, OUR_TOKENS = 128, 8192, 768, 2048


def peer_config() -> BertConfig:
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

    def unigram_loss(self) -> float:
        "The validation loss of the training set's token frequencies."
        dls = self.loaders()
        train, valid = (torch.cat([torch.where(y == -100, x, y).flatten() for x, y in dl]) for dl in dls.loaders)
        counts = np.bincount(train, minlength=dls.train.vocab.size) * ~dls.train.vocab.is_special + 1
        targets = torch.cat([y[y != -100] for _, y in dls.valid])
        return float(-np.log(counts / counts.sum())[targets].mean())

    def peer(self, seconds: float, lr: float, points: int = 1) -> dict:
        "Trainer with BERT 4 x 128, 15% masking and AdamW; its linear schedule is laid over the time."
        dls = self.loaders()
        judge, tok = mlm_learner(dls, peer_config()), dls.train.vocab.tok
        torch.manual_seed(0)
        model = type(judge.hf_model)(judge.hf_model.config)  # as transformers starts it
        texts, [(_, training)] = list(read_documents(self.corpus)), dls.train_ds.parts
        rows, bs = peer_rows([texts[index] for index in training], tok, "line-by-line", PEER_TOKENS, LENGTH)
        snapshots = Snapshots(model, seconds, points)

        class Clock(TrainerCallback):
            def on_train_begin(self, *args, **kwargs):
                snapshots.began = time.perf_counter()

            def on_step_end(self, args, state, control, **kwargs):
                control.should_training_stop = snapshots.elapsed >= seconds
                snapshots.take(last=control.should_training_stop)

        with TemporaryDirectory() as out:
            job, collate = Job("", "", PEER_TOKENS, steps=10**9, lr=lr), DataCollatorForLanguageModeling(tok)
            trainer = peer_trainer(job, model, rows, bs, collate, Clock(), out, "group_by_length")
            trainer.create_optimizer()
            trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
                trainer.optimizer, lambda _: lr_factor("linear", min(snapshots.elapsed / seconds, 1), warmup=0.06)
            )
            trainer.train()
        return {"curve": snapshots.curve(judge), "steps": trainer.state.global_step, "params": model.num_parameters()}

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
