"fasthugs and transformers' Trainer, set up to do the same job."

import random
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from tempfile import TemporaryDirectory

import torch
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_pt_utils import get_length_grouped_indices
from transformers.utils import is_flash_attn_2_available

from fasthugs.lm import Callback, MLMDataLoaders, mlm_learner, read_documents
from fasthugs.model.families import layers_of

LENGTH = 256
BATCHINGS = ["concatenated", "length-grouped", "line-by-line"]


@dataclass(frozen=True)
class Job:
    corpus: str
    model: str  # a folder with a config and a tokenizer
    tokens: int  # real tokens a step
    steps: int
    device: str = "cpu"
    compile: bool | None = False  # None leaves it to fasthugs
    lr: float = 1e-4
    precision: str = "fp32"
    length: int = LENGTH
    workers: int = 0  # of the peer's loader
    attention: str = "sdpa"  # the peer's
    keeps_memory: bool = False  # whether the peer's allocator is tuned as fasthugs tunes its own


def peer_rows(texts, tok, batching: str, tokens: int, length: int = LENGTH) -> tuple[list[dict], int]:
    "The peer's rows in the order it trains on them, and the batch size that gives it about `tokens` a step."
    documents = tok(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
    if batching == "concatenated":
        stream = [token for document in documents for token in (*document, tok.sep_token_id)]
        documents = [stream[: len(stream) - len(stream) % (length - 2)]]
    rows = [
        [tok.cls_token_id, *ids[start : start + length - 2], tok.sep_token_id]
        for ids in documents
        for start in range(0, len(ids), length - 2)
    ]
    bs, generator = round(tokens * len(rows) / sum(map(len, rows))), random.Random(0)
    generator.shuffle(rows)
    if batching == "length-grouped":
        # Trainer's own grouping. It starts with the longest batches, so they are shuffled to make a short run typical.
        order = get_length_grouped_indices(list(map(len, rows)), bs, generator=torch.Generator().manual_seed(0))
        batches = [order[start : start + bs] for start in range(0, len(order) - bs + 1, bs)]
        rows = [rows[index] for batch in generator.sample(batches, len(batches)) for index in batch]
    return [{"input_ids": row} for row in rows], bs


class TargetsOnly(torch.nn.Module):
    "A BERT or RoBERTa whose head sees only the targets, as a skilled user writes it. ModernBERT has that built in."

    def __init__(self, model) -> None:
        super().__init__()
        self.encoder, self.head = model.base_model, model.cls if hasattr(model, "cls") else model.lm_head

    def forward(self, input_ids, labels, attention_mask=None):
        states, scored = self.encoder(input_ids, attention_mask=attention_mask)[0], labels != -100
        return {"loss": torch.nn.functional.cross_entropy(self.head(states[scored]), labels[scored])}


def peer_model(job: Job):
    config = AutoConfig.from_pretrained(job.model)
    config.sparse_prediction = True  # read by ModernBERT only
    # Without that package, SDPA takes torch's own flash kernel wherever a batch has no padding.
    attention = "flash_attention_2" if job.device == "cuda" and is_flash_attn_2_available() else job.attention
    return AutoModelForMaskedLM.from_config(config, attn_implementation=attention, dtype=torch.float32)


def collated(collator, is_full: bool, examples):
    batch = collator(examples)
    if is_full:  # full rows need no mask, which would keep a compiled model from flash attention
        batch.pop("attention_mask", None)
    return batch


def run_bare(job: Job, after_step) -> None:
    "No `Trainer`: a loop over the stock model, with each layer compiled and its batches already on the device."
    tok, model = AutoTokenizer.from_pretrained(job.model), peer_model(job).to(job.device).train()
    rows, bs = peer_rows(read_documents(job.corpus), tok, "concatenated", job.tokens, job.length)
    collate = partial(collated, DataCollatorForLanguageModeling(tok), True)
    batches = [collate(rows[start : start + bs]).to(job.device) for start in range(0, len(rows) - bs, bs)[:30]]
    for layer in layers_of(model) if job.compile else ():
        layer.compile()
    model = model if model.config.model_type == "modernbert" else TargetsOnly(model)
    optimizer = torch.optim.AdamW(model.parameters(), job.lr, fused=True)
    for batch in islice(cycle(batches), job.steps):
        with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16"):
            loss = model(**batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad()
        after_step(batch["input_ids"].numel())


def run_peer(job: Job, batching: str, after_step, model=None, texts=None, targets_only: bool = False) -> None:
    "`after_step(tokens)` is called after each optimizer step."
    tok, model = AutoTokenizer.from_pretrained(job.model), model or peer_model(job)
    rows, bs = peer_rows(texts or read_documents(job.corpus), tok, batching, job.tokens, job.length)
    counts = cycle(sum(len(row["input_ids"]) for row in rows[at : at + bs]) for at in range(0, len(rows) - bs + 1, bs))
    model = TargetsOnly(model) if targets_only and model.config.model_type != "modernbert" else model
    collator = DataCollatorForLanguageModeling(tok, pad_to_multiple_of=8 if job.device == "cuda" else None)
    collate, rows = partial(collated, collator, batching == "concatenated"), rows[: len(rows) - len(rows) % bs]

    class AfterStep(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            after_step(next(counts))

    with TemporaryDirectory() as out:
        peer_trainer(job, model, rows, bs, collate, AfterStep(), out).train()


def peer_trainer(job: Job, model, rows, bs: int, collate, callback, out: str, sampling: str = "sequential") -> Trainer:
    on_cuda = job.device == "cuda"
    arguments = TrainingArguments(
        out,
        per_device_train_batch_size=bs,
        max_steps=job.steps,
        train_sampling_strategy=sampling,
        optim="adamw_torch_fused",
        learning_rate=job.lr,
        warmup_steps=round(0.06 * job.steps),
        weight_decay=0.01,
        adam_beta2=0.98,
        adam_epsilon=1e-6,
        use_cpu=not on_cuda,
        bf16=job.precision == "bf16",
        tf32=on_cuda or None,
        torch_compile=job.compile,
        dataloader_pin_memory=on_cuda,
        dataloader_num_workers=job.workers,
        dataloader_persistent_workers=bool(job.workers),
        logging_nan_inf_filter=False,  # which waits for the device at every step
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, collate, rows, callbacks=[callback])
    trainer.remove_callback(PrinterCallback)
    return trainer


def our_learner(job: Job, pretrained: bool = False, valid_pct: float = 0, join: bool = False):
    sizes = {"max_seq_len": job.length, "max_tokens": job.tokens, "join": join}
    dls = MLMDataLoaders.from_files(job.corpus, job.model, valid_pct=valid_pct, device=job.device, **sizes)
    learn = mlm_learner(dls, pretrained=pretrained)
    learn.say = lambda message: None
    return learn


def run_ours(job: Job, learn, after_step) -> None:
    class AfterStep(Callback):
        order, run_valid = 99, False

        def after_batch(self):
            after_step(self.learn.live.batch.tokens)

    with TemporaryDirectory() as out:
        learn.pretrain(
            out,
            steps=job.steps,
            lr=job.lr,
            # The peer's job. From random weights, these three would otherwise follow the from-scratch recipe.
            optimizer="adamw",
            schedule="linear",
            train_mlm_probability=0.15,
            precision=job.precision,
            compile=job.compile,
            restore_best=False,
            cbs=AfterStep,
        )
