# Copy to .pre-commit-config.yaml, and run `pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: harness-verify
        name: harness verify
        entry: harness verify --allow-missing --allow-stale
        language: system
        pass_filenames: false
        always_run: true
