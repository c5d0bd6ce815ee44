PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ENGINES_VENV ?= .venv-engines

.PHONY: demo test lint engines older-engines check-engines

demo: $(VENV)/.installed
	$(BIN)/moeplan optimize --slo 20tps --gpus 226

test: $(VENV)/.installed-test
	$(BIN)/pytest -q -n auto --dist worksteal

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

engines: $(ENGINES_VENV)/.installed

# The releases that --engine-version offers, and those that Dynamo pins.
OLDER := sglang-0.5.10 sglang-0.5.20 sglang-0.5.21 sglang-0.5.23 vllm-0.31.0
older-engines: $(OLDER:%=$(ENGINES_VENV)/older/%)

$(ENGINES_VENV)/older/%: | engines
	$(ENGINES_VENV)/bin/pip install --quiet --no-deps --no-compile --target $@ $(subst -,==,$*)

# CHECK takes the options of `python -m engine_check matrix`, such as CHECK=--sample.
check-engines: $(VENV)/.installed-test engines
	$(BIN)/pytest -q engine_check/tests
	$(BIN)/python -m engine_check matrix $(CHECK)

# Without dependencies, so that no GPU library is installed.
$(ENGINES_VENV)/.installed: engine_check/requirements.txt
	$(PYTHON) -m venv $(ENGINES_VENV)
	$(ENGINES_VENV)/bin/pip install --quiet --no-deps --no-compile --requirement $<
	touch $@

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
