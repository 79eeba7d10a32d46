PYTHON ?= python3
VENV := .venv
# DVC runs each stage with whichever `python` is on PATH.
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: repro test lint bench install

repro: install
	@test -e .git || { echo "DVC needs git, and this folder has none: run 'git init'" >&2; exit 2; }
	$(VENV)/bin/dvc repro $(DVC_FLAGS)
	@$(VENV)/bin/harness audit receipts/evaluate.json

# Two test workers share the cores, so an idle thread must sleep and not spin.
test: install
	OMP_WAIT_POLICY=PASSIVE $(VENV)/bin/pytest -n 2 --dist loadgroup $(PYTEST_FLAGS)

lint: install
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The CPU's benchmarks, each as docs/benchmarks.md describes it.
bench: install
	for name in mamba3_speed "delta_layer cpu" "delta_model cpu" review_history review_id catch_rate \
	data_scale; \
	do $(VENV)/bin/python -m benchmarks.$$name || exit; done

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -c constraints.txt -e '.[train,dev]'
	touch $@
