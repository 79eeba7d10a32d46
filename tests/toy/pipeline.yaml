stages:
  data:
    cmd: python code/data.py
    deps: [code/data.py, raw.csv]
    outs:
      - artifacts/data
      - receipts/data.json: {cache: false, persist: true}
  gate:
    cmd: python code/gate.py
    deps: [code/gate.py, code/lib]
    params: [gate]
    outs:
      - receipts/gate.json: {cache: false, persist: true}
  train:
    cmd: python code/train.py
    deps: [code/train.py, code/lib, artifacts/data, receipts/data.json, receipts/gate.json]
    params: [train]
    outs:
      - artifacts/train/adapter
      - artifacts/train/steps.csv: {cache: false}
      - receipts/train.json: {cache: false, persist: true}
  evaluate:
    cmd: python code/evaluate.py
    deps:
      - code/evaluate.py
      - artifacts/data
      - artifacts/train/adapter
      - receipts/data.json
      - receipts/gate.json
      - receipts/train.json
    outs:
      - artifacts/evaluate/predictions.jsonl: {cache: false}
      - receipts/evaluate.json: {cache: false, persist: true}
    metrics:
      - artifacts/evaluate/metrics.json: {cache: false}
