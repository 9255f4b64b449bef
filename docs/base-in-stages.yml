# A base-size encoder from random weights, in three stages after the pattern of ModernBERT and Ettin.
#   torchrun --nproc-per-node 8 -m fasthugs pretrain --config base-in-stages.yml --out runs/base
# Put your own folders in, and add --dry-run first. It has run only at toy size, so its figures are a starting point.
model: base
data: [corpus/web]  # trains the tokenizer, gives the validation text, and is the data of stage 1
max_seq_len: 1024   # the rows of stage 1, and of every validation
join: true          # full rows
max_tokens: 32768   # in one batch on one GPU; lower it if memory is short
lr: 1.5e-3
eval_every: 1000

stages:
  # Most of the budget: short rows and many masks, at a constant rate.
  - tokens: 17_000_000_000
    accumulate_tokens: 524288  # in a step, over all GPUs
    mlm_probability: 0.3
    schedule: constant
    warmup: 0.03

  # Long rows, from text that has long documents. The context is extended here. Branch from the end of this stage.
  - tokens: 2_000_000_000
    data: [corpus/web, corpus/books]
    weights: [0.4, 0.6]
    max_seq_len: 8192
    accumulate_tokens: 1048576

  # The decay, with few masks and on the best text.
  - tokens: 1_000_000_000
    data: [corpus/books, corpus/reference]
    weights: [0.5, 0.5]
    mlm_probability: 0.15
    schedule: linear
