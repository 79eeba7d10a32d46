# SmolLM2-135M-Instruct learns to write dates, on a CPU. Keys that are left out take their defaults.
runtime:
  device: cpu
  threads: 1

kernels:
  backends: [torch]

data:
  task: generate
  train: chats.jsonl
  validation: 0.05
  test: 0.15
  messages: messages

model:
  base: HuggingFaceTB/SmolLM2-135M-Instruct
  revision: "12fd25f77366fa6b3b4b768ec3050bf629380bac"

parity:
  seed: 0

repeat:
  seed: 0

train:
  steps: 50
  batch: 8
  micro_batch: 8
  lr: 0.001

evaluate:
  batch: 32
