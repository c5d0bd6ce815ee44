PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ENGINES_VENV ?= .venv-engines
export ROUTERS_VENV ?= .venv-routers
export PROMETHEUS_DIR ?= .prometheus

.PHONY: demo test lint routers prometheus engines older-engines check-engines

demo: $(VENV)/.installed
	$(BIN)/moeplan optimize --slo 20tps --gpus 226

test: $(VENV)/.installed-test
	$(BIN)/pytest -q -n auto --dist worksteal

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The real routers, which the tests start before mock workers.
routers: $(ROUTERS_VENV)/bin/vllm-router

$(ROUTERS_VENV)/bin/vllm-router:
	$(PYTHON) -m venv $(ROUTERS_VENV)
	$(ROUTERS_VENV)/bin/pip install --quiet sglang-router==0.3.2 vllm-router==0.1.17

# Debian's Prometheus, unpacked: installing it would start a service.
prometheus: $(PROMETHEUS_DIR)/usr/bin/prometheus

$(PROMETHEUS_DIR)/usr/bin/prometheus:
	mkdir -p $(PROMETHEUS_DIR)
	cd $(PROMETHEUS_DIR) && apt-get download -qq prometheus && dpkg-deb -x prometheus_*.deb . && rm prometheus_*.deb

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
