stages:
  probe:
    cmd: python stages.py
    always_changed: true
    outs:
      - artifacts/probe/runtime.json: {cache: false}
      - artifacts/probe/data.json: {cache: false}
      - artifacts/probe/base.json: {cache: false}
  data:
    cmd: python stages.py
    deps: [stages.py, artifacts/probe/runtime.json, artifacts/probe/data.json]
    params: [data]
    outs:
      - artifacts/data
      - receipts/data.json: {cache: false, persist: true}
  gate:
    cmd: python stages.py
    deps: [stages.py, artifacts/probe/runtime.json]
    params: [runtime, gate]
    outs:
      - artifacts/build
      - receipts/gate.json: {cache: false, persist: true}
  train:
    cmd: python stages.py
    deps:
      - stages.py
      - artifacts/probe/runtime.json
      - artifacts/probe/base.json
      - artifacts/build
      - artifacts/data
      - receipts/data.json
      - receipts/gate.json
    params: [runtime, data, model, train]
    outs:
      - artifacts/train/adapter
      - artifacts/train/steps.csv: {cache: false}
      - receipts/train.json: {cache: false, persist: true}
  evaluate:
    cmd: python stages.py
    deps:
      - stages.py
      - artifacts/probe/runtime.json
      - artifacts/data
      - artifacts/train/adapter
      - receipts/data.json
      - receipts/gate.json
      - receipts/train.json
    params: [runtime]
    outs:
      - artifacts/evaluate/predictions.jsonl: {cache: false}
      - artifacts/evaluate/validation.jsonl: {cache: false}
      - receipts/evaluate.json: {cache: false, persist: true}
    metrics:
      - artifacts/evaluate/metrics.json: {cache: false}
