# A stage depends on the receipts of all its ancestors: with the parent's alone, DVC would skip
# past a failed gate. Receipts are `cache: false`, which keeps the run cache from restoring one,
# and `persist: true`, so that a stage that refuses to start leaves its last receipt alone.
# Through files such as train_data.json and gates.json, `probe` hands a stage just the params
# that it uses, so that new test rows do not retrain, and a new `train.lr` reruns no gate.
stages:
  probe:
    cmd: python -m stages.probe
    always_changed: true
    outs:
      - artifacts/probe/runtime.json: {cache: false}
      - artifacts/probe/kernels.json: {cache: false}
      - artifacts/probe/data.json: {cache: false}
      - artifacts/probe/base.json: {cache: false}
      - artifacts/probe/plan.json: {cache: false}
      - artifacts/probe/train_data.json: {cache: false}
      - artifacts/probe/selection.json: {cache: false}
      - artifacts/probe/gates.json: {cache: false}
      - artifacts/probe/sharding.json: {cache: false}
      - artifacts/probe/metric_code.json: {cache: false}

  data:
    cmd: python -m stages.data
    deps:
      - stages/data.py
      - stages/__init__.py
      - harness/pipeline/data.py
      - harness/pipeline/splits.py
      - harness/pipeline/__init__.py
      - harness/__init__.py
      - harness/errors.py
      - harness/config
      - harness/identity
      - harness/project
      - harness/receipts
      - harness/recording
      - harness/data
      - harness/tasks
      - artifacts/probe/runtime.json
      - artifacts/probe/train_data.json
    params: [model]
    outs:
      - artifacts/data/train.jsonl
      - artifacts/data/validation_share.jsonl
      - artifacts/data/tokenizer.json
      - receipts/data.json: {cache: false, persist: true}

  held_out:
    cmd: python -m stages.held_out
    deps:
      - stages/held_out.py
      - stages/__init__.py
      - harness/pipeline/held_out.py
      - harness/pipeline/splits.py
      - harness/pipeline/__init__.py
      - harness/__init__.py
      - harness/errors.py
      - harness/config
      - harness/identity
      - harness/project
      - harness/receipts
      - harness/recording
      - harness/data
      - harness/tasks
      - artifacts/probe/runtime.json
      - artifacts/probe/data.json
      - receipts/data.json
    params: [data]
    outs:
      - artifacts/data/validation.jsonl
      - artifacts/data/test.jsonl
      - receipts/held_out.json: {cache: false, persist: true}

  build:
    cmd: python -m stages.build
    deps:
      - stages/build.py
      - stages/__init__.py
      - harness/pipeline/build.py
      - harness/pipeline/__init__.py
      - harness/__init__.py
      - harness/errors.py
      - harness/config
      - harness/identity
      - harness/project
      - harness/receipts
      - harness/recording
      - harness/kernels
      - harness/models
      - artifacts/probe/runtime.json
      - artifacts/probe/base.json
    params: [runtime, model]
    outs:
      - artifacts/build
      - receipts/build.json: {cache: false, persist: true}

  parity:
    cmd: python -m stages.parity
    deps:
      - stages/parity.py
      - stages/__init__.py
      - harness/pipeline/parity.py
      - harness/pipeline/__init__.py
      - harness/__init__.py
      - harness/errors.py
      - harness/config
      - harness/identity
      - harness/project
      - harness/receipts
      - harness/recording
      - harness/kernels
      - harness/models
      - harness/data
      - harness/tasks
      - harness/adapters
      - harness/training
      - harness/gates
      - artifacts/probe/runtime.json
      - artifacts/probe/kernels.json
      - artifacts/probe/plan.json
      - artifacts/probe/gates.json
      - artifacts/build
      - receipts/build.json
    params: [runtime, kernels, data.task, model, parity]
    outs:
      - artifacts/parity
      - receipts/parity.json: {cache: false, persist: true}

  repeat:
    cmd: python -m stages.repeat
    deps:
      - stages/repeat.py
      - stages/__init__.py
      - harness/pipeline/repeat.py
      - harness/pipeline/__init__.py
      - harness/__init__.py
      - harness/errors.py
      - harness/config
      - harness/identity
      - harness/project
      - harness/receipts
      - harness/recording
      - harness/kernels
      - harness/models
      - harness/data
      - harness/tasks
      - harness/adapters
      - harness/training
      - harness/gates
      - artifacts/probe/runtime.json
      - artifacts/probe/kernels.json
      - artifacts/probe/plan.json
      - artifacts/probe/gates.json
      - artifacts/build
      - receipts/build.json
      - receipts/parity.json
    params: [runtime, kernels, data.task, model, repeat]
    outs:
      - artifacts/repeat
      - receipts/repeat.json: {cache: false, persist: true}

  train:
    cmd: python -m stages.train
    deps:
      - stages/train.py
      - stages/__init__.py
      - harness/pipeline/train.py
      - harness/pipeline/inputs.py
      - harness/pipeline/resuming.py
      - harness/pipeline/training_setup.py
      - harness/pipeline/__init__.py
      - harness/__init__.py
      - harness/errors.py
      - harness/config
      - harness/identity
      - harness/project
      - harness/receipts
      - harness/recording
      - harness/kernels
      - harness/models
      - harness/data
      - harness/tasks
      - harness/training
      - harness/gates
      - artifacts/probe/runtime.json
      - artifacts/probe/kernels.json
      - artifacts/probe/plan.json
      - artifacts/probe/base.json
      - artifacts/probe/train_data.json
      - artifacts/probe/selection.json
      - artifacts/build
      - artifacts/data/train.jsonl
      - artifacts/data/validation_share.jsonl
      - artifacts/data/tokenizer.json
      - receipts/data.json
      - receipts/build.json
      - receipts/parity.json
      - receipts/repeat.json
    params: [runtime, kernels, model, train]
    outs:
      - artifacts/train/adapter
      - artifacts/train/snapshots
      - artifacts/train/steps.csv: {cache: false}
      - artifacts/train/validation.csv: {cache: false}
      - receipts/train.json: {cache: false, persist: true}

  evaluate:
    cmd: python -m stages.evaluate
    deps:
      - stages/evaluate.py
      - stages/__init__.py
      - harness/pipeline/evaluate.py
      - harness/pipeline/inputs.py
      - harness/pipeline/__init__.py
      - harness/__init__.py
      - harness/errors.py
      - harness/config
      - harness/identity
      - harness/project
      - harness/receipts
      - harness/recording
      - harness/kernels
      - harness/models
      - harness/data
      - harness/tasks
      - harness/adapters
      - harness/evaluation
      - harness/gates
      - artifacts/probe/runtime.json
      - artifacts/probe/kernels.json
      - artifacts/probe/plan.json
      - artifacts/probe/base.json
      - artifacts/probe/data.json
      - artifacts/probe/sharding.json
      - artifacts/probe/metric_code.json
      - artifacts/build
      - artifacts/data/test.jsonl
      - artifacts/data/validation.jsonl
      - artifacts/data/tokenizer.json
      - artifacts/train/adapter
      - receipts/data.json
      - receipts/held_out.json
      - receipts/build.json
      - receipts/parity.json
      - receipts/repeat.json
      - receipts/train.json
    params: [runtime, kernels, data, model, evaluate]
    outs:
      - artifacts/evaluate/predictions.jsonl
      - artifacts/evaluate/validation.jsonl
      - artifacts/evaluate/reference.json
      - artifacts/evaluate/confusion.json: {cache: false}
      - receipts/evaluate.json: {cache: false, persist: true}
    metrics:
      - artifacts/evaluate/metrics.json: {cache: false}

plots:
  - artifacts/train/steps.csv:
      title: Training loss
      x: step
      y: loss
  - artifacts/train/validation.csv:
      title: Validation loss
      x: step
      y: validation_loss
  - artifacts/evaluate/confusion.json:
      title: Confusion matrix of the test rows
      template: confusion
      x: actual
      y: predicted
