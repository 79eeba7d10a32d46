PYTHON ?= python3
VENV := .venv
# DVC runs each stage with whichever `python` is on PATH.
export PATH := $(abspath $(VENV))/bin:$(PATH):$(abspath $(VENV))/llama.cpp/bin
# Many images set this, and then each of the tests' processes compiles harness anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: repro test test-quick test-install lint bench install llama.cpp

repro: install
	@test -e .git || { echo "DVC needs git, and this folder has none: run 'git init'" >&2; exit 2; }
	$(VENV)/bin/dvc repro $(DVC_FLAGS)
	@$(VENV)/bin/harness audit receipts/evaluate.json

# Two test workers share the cores, so an idle thread must sleep and not spin.
test: install $(VENV)/lm-eval/installed llama.cpp
	OMP_WAIT_POLICY=PASSIVE $(VENV)/bin/pytest -n 2 --dist loadgroup $(PYTEST_FLAGS)

test-quick: install
	OMP_WAIT_POLICY=PASSIVE $(VENV)/bin/pytest -n 2 --dist loadgroup -m 'not slow' $(PYTEST_FLAGS)

# As a user installs it: a wheel, and the newest packages that it allows. Only torch is pinned.
test-install:
	$(PYTHON) .ci/fresh_install.py '$(shell grep '^torch==' constraints.txt)'

lint: install
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# The CPU's benchmarks, each as docs/benchmarks.md describes it.
bench: install
	$(VENV)/bin/python -m benchmarks

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -c constraints.txt -e '.[train,qlora,publish,dev]'
	touch $@

# The tests of exports start a real server: the one on PATH, or else conda-forge's.
llama.cpp: install
	@command -v llama-server > /dev/null || { \
		conda=$$(command -v micromamba || command -v mamba || command -v conda) || { \
			echo "the tests need llama-server on PATH, or micromamba to install it" >&2; exit 2; }; \
		"$$conda" create --yes --quiet --prefix $(abspath $(VENV))/llama.cpp \
			--override-channels --channel conda-forge 'llama.cpp=*=cpu*'; }

# Apart, where only their tests look: transformers would import their SciPy in every stage.
$(VENV)/lm-eval/installed: $(VENV)/installed
	rm -rf $(@D)
	$(VENV)/bin/python -m pip install --quiet --no-warn-script-location -c constraints.txt \
		--prefix $(@D) lm-eval trl
	mkdir -p $(@D) && touch $@
