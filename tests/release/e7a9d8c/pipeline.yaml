stages:
  train:
    cmd: harness run -- sh train.sh
    deps: [train.sh, given]
    outs:
      - adapter
      - receipts/train.json: {cache: false, persist: true}
  score:
    cmd: harness run -- sh score.sh
    deps: [score.sh, adapter, receipts/train.json]
    outs:
      - receipts/score.json: {cache: false, persist: true}
    metrics:
      - metrics.json: {cache: false}
