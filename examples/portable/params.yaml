# The tiny Qwen3.5 learns odd and even, portably. Keys that are left out take their defaults.
runtime:
  device: cuda  # cpu gives the same bits
  portable: true

kernels:
  check: []

data:
  task: generate
  train: rows.jsonl
  validation: 0.05
  test: 0.1

model:
  base: tiny
  preset: qwen3.5-9b

parity:
  seed: 0

repeat:
  seed: 0

train:
  steps: 40
  batch: 8
  micro_batch: 8
  lr: 0.003
  schedule: cosine
  weight_decay: 0.01
  dropout: 0.05
  validate_every: 20
  snapshot_every: 20

evaluate:
  max_new_tokens: 4
