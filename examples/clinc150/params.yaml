# SmolLM2-135M on CLINC150, on a CPU. Keys that are left out take their defaults.
runtime:
  device: cpu
  threads: 1

kernels:
  backends: [torch]

data:
  task: classify
  train: data/train.csv
  validation: data/validation.csv
  test: data/test.csv
  text: text
  labels: [intent, domain]
  suffix: " intent:"

model:
  base: HuggingFaceTB/SmolLM2-135M
  revision: "93efa2f097d58c2a74874c7e644dbc9b0cee75a2"

parity:
  seed: 0

repeat:
  seed: 0

train:
  steps: 938  # two epochs
  batch: 32
  micro_batch: 32
  lr: 0.001
  rank: 8
  alpha: 16
  seed: 0

evaluate:
  batch: 64
