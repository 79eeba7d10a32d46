# Every key is described in docs/pipeline.md.
runtime:
  device: cpu  # or cuda; never chosen for you
  threads: 2

kernels:
  check: [gdn, conv, attention, kda, mamba3, delta]
  backends: [torch, fla]  # [torch] where there is no Triton, as on a Mac
  use: torch  # fla on a GPU

data:
  task: classify
  train: unicode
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
  micro_batch: 16
  lr: 0.003
  rank: 8
  alpha: 16
  precision: fp32  # bf16 on a GPU
  seed: 0

evaluate:
  batch: 64
  arithmetic: native  # or peft, or merged
  delta: torch  # fused on a GPU
  graphs: false  # replay CUDA graphs
