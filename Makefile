# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# pip installs the packages, unless UV names the path of uv, which is faster.
INSTALL = $(if $(UV),$(UV) pip install -q --python $(BIN)/python,$(BIN)/pip install -qq --no-compile)
# Modules are compiled at their first import. The tests start hundreds of interpreters, and each
# would compile them all again if the bytecode were not kept.
unexport PYTHONDONTWRITEBYTECODE
# Tests with servers mostly wait, so several files run at once.
JOBS ?= 4

# The folders or files to test. Empty means all of `tests` but the integrations and model servers.
TESTS ?=

.PHONY: demo test test-parallel test-realtime test-quick lint test-integrations test-model-servers \
	test-oldest bench soak

demo: $(VENV)/demo.installed
	@$(BIN)/python docs/examples/demo.py

# Tests that depend on the real clock or on a free core run after the others, one at a time.
test:
	$(MAKE) --no-print-directory --keep-going -j1 test-parallel test-realtime

test-parallel: $(VENV)/test.installed
	$(BIN)/python -m pytest -q -n $(JOBS) --dist loadfile -m 'not realtime' $(TESTS)

test-realtime: $(VENV)/test.installed
	$(BIN)/python -m pytest -q -m realtime $(TESTS)

test-quick: $(VENV)/test.installed
	$(BIN)/python -m pytest -q -m 'not server and not large and not realtime' $(TESTS)

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

test-integrations:
	$(MAKE) --no-print-directory test TESTS=tests/integrations

# Not in CI, because they take minutes. They run on Linux, in a network that has only loopback.
SERVER_VENV ?= .venv
SERVER_ray = 'ray[serve]~=2.61.0'
SERVER_bento = 'bentoml~=1.4.40'
# MLServer's workers start with uvloop 0.21, and fail with 0.24.
SERVER_mlserver = 'mlserver~=1.7.1' 'uvloop<0.22'
test-model-servers: $(VENV)/test.installed $(foreach name,ray bento mlserver,$(SERVER_VENV)-$(name)/server.installed)
	SERVER_VENV=$(SERVER_VENV) unshare --map-root-user --net sh -c \
		'PATH=$$PATH:/usr/sbin ip link set lo up && $(BIN)/python -m pytest -q tests/model_servers'

$(SERVER_VENV)-%/server.installed: override BIN = $(@D)/bin
$(SERVER_VENV)-%/server.installed: pyproject.toml
	$(PYTHON) -m venv $(if $(UV),--without-pip) $(@D)
	$(INSTALL) $(SERVER_$*) -e .
	touch $@

# The quick tests, with each dependency that users get at its lower bound.
test-oldest:
	mkdir -p .venv-oldest
	$(PYTHON) .ci/oldest.py > .venv-oldest/constraints.txt
	$(MAKE) --no-print-directory test-quick VENV=.venv-oldest PINS='-c .venv-oldest/constraints.txt'

BENCHMARKS = diagnosis advice diagnosis_cost readme_cost request_cost log_cost scrape_cost percentile_accuracy memory torchserve_cost opentelemetry_cost report_cost compare_errors period_errors throughput

# Runs them all, and then fails if any figure passed its limit.
bench: $(VENV)/bench.installed
	@status=0; for name in $(BENCHMARKS); do \
		printf '\n== %s\n' $$name; $(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

soak: $(VENV)/bench.installed
	$(BIN)/python benchmarks/soak.py

$(VENV)/%.installed: pyproject.toml
	$(PYTHON) -m venv $(if $(UV),--without-pip) $(VENV)
	$(INSTALL) $(PINS) -e '.[$*]'
	touch $@
