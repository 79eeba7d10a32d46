finetune:
  lr: 0.01
  steps: 40
  seed: 0
