# Edit this file, then run `dvc repro`. A key that is left out takes its default.
runtime:
  device: cpu  # cpu or cuda; never chosen for you
  threads: 2  # they change the bits
  portable: false  # true is slower, and gives the same bits on any processor

kernels:
  check: [kda, mamba3, norm, glu, lora]  # gated as well as those in use; [] is the quickest
  backends: [torch, fla]  # [torch] where there is no Triton, as on a Mac
  use: torch  # torch, or on a GPU fla
  plan: null  # a file from `harness tune`

data:
  task: classify  # classify or generate
  train: unicode  # the built-in data, or a file, folder or glob of CSV, JSON (Lines) or Parquet
  validation: 0.05  # a file, a share to hold out of train, or null
  test: unicode  # with a train file: another file, or a share such as 0.1
  max_tokens: 512  # longer rows are cut, and counted
  skip_bad_rows: false  # true skips a few rows that cannot be read, and counts them
  # To classify:
  text: name  # the column of the text
  labels: [category, bidirectional, decomposition]  # a head for each of these columns
  suffix: ""  # follows each text; the heads read its last token
  # To generate:
  format: null  # messages, sharegpt, alpaca, prompt_completion or text
  train_on: all_answers  # of a chat; or last_answer
  prompt: prompt  # two columns,
  completion: completion
  chat: false  # which the chat template wraps if this is true;
  messages: null  # or one column of chat messages

model:
  base: tiny  # tiny, a checkpoint's folder, or a name on the hub
  revision: null  # for a name on the hub: its commit, in quotes
  remote_code: false  # whether the base's own Python code may run
  quantize: null  # nf4 holds the linear layers in four bits, as QLoRA does
  family: auto  # or generic: any causal model, with no kernel gated alone
  preset: qwen3.5-9b  # the architecture and head sizes of the tiny base
  seed: 0  # of the tiny base, or of the proxy model that the gates run on

parity:
  seed: 0

repeat:
  seed: 0

train:
  steps: 180  # or null, with epochs
  epochs: null
  batch: 32  # rows a step
  micro_batch: 16  # rows a forward pass
  micro_batch_tokens: null  # tokens a forward pass; if both are set, both hold
  lr: 0.003
  schedule: linear  # linear, cosine or constant
  weight_decay: 0.0
  max_grad_norm: 1.0  # or null, for no clipping
  rank: 8
  alpha: 16
  dropout: 0.0
  targets: null  # every linear layer, or a list such as [q_proj, v_proj]
  rslora: false
  validate_every: null  # steps between validation losses; the same bits
  select: last  # last, or best by validation loss
  patience: null  # stop after this many validations that are no better
  precision: fp32  # fp32, or on a GPU bf16
  delta: peft  # peft, or on a GPU fused
  graphs: false  # on a GPU: replay CUDA graphs, which is faster on short rows
  gradient_checkpointing: false  # less memory for more time; the same bits
  memory_gib: null  # or a budget, and only as much is recomputed as it takes; the same bits
  snapshot_every: null  # steps between the snapshots that `harness replay --sample` needs
  ranks: 1  # processes under torchrun; the same bits
  shard_base: false  # true spreads the base over the ranks; the same bits
  seed: 0

evaluate:
  batch: 64
  arithmetic: native  # native, peft or merged
  base_format: null  # as it was trained; or bf16, to score a quantised training on the whole base
  delta: torch  # torch, or on a GPU fused
  graphs: false  # on a GPU: replay CUDA graphs
  # To generate:
  metrics: []  # besides exact match: token_f1, rouge_l, valid_json, or your own module:function
  max_new_tokens: null  # null is as many as data.max_tokens
