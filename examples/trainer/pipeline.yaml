# Copy this to dvc.yaml. Under that name here, it would join this repository's own pipeline.
stages:
  finetune:
    cmd: python stage.py
    deps: [stage.py, train.py, base, train.jsonl, test.jsonl]
    params: [finetune]
    outs:
      - adapter
      - receipts/finetune.json: {cache: false, persist: true}
