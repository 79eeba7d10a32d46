echo '{"accuracy": 0.9, "f1": [0.8, 0.7], "DATE": {"f1": 0.5}, "eval_runtime": 1.5}' >metrics.json
