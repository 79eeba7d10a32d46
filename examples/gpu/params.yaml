# The pipeline on one CUDA GPU: the real head counts, hidden size 1024, and compiled kernels.
runtime:
  device: cuda
  threads: 2

kernels:
  check: [kda, mamba3]
  backends: [torch, fla]
  use: fla
  plan: kernel-plan.json

data:
  task: classify
  train: unicode
  validation: 0.05
  test: unicode
  text: name
  labels: [category, bidirectional, decomposition]

model:
  base: tiny
  preset: qwen3.5-9b
  seed: 0

parity:
  seed: 0

repeat:
  seed: 0

train:
  steps: 150
  batch: 32
  micro_batch: 32
  lr: 0.002
  rank: 8
  alpha: 16
  precision: bf16
  delta: fused
  seed: 0

evaluate:
  batch: 64
  arithmetic: native
  delta: fused
  graphs: true
