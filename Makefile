# Each target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint test-integrations test-oldest bench soak

demo: $(VENV)/demo.installed
	@$(BIN)/python docs/examples/demo.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-integrations: $(VENV)/test.installed
	$(BIN)/python -m pytest tests/integrations

# The whole suite, with each dependency that users get at its lower bound.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) .ci/oldest.py > .venv-oldest/constraints.txt
	.venv-oldest/bin/pip install -q -c .venv-oldest/constraints.txt -e '.[test]'
	.venv-oldest/bin/python -m pytest

BENCHMARKS = request_cost scrape_cost memory torchserve_cost opentelemetry_cost report_cost throughput

# Runs them all, and then fails if any missed its target.
bench: $(VENV)/bench.installed
	@status=0; for name in $(BENCHMARKS); do \
		printf '\n== %s\n' $$name; $(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

soak: $(VENV)/bench.installed
	$(BIN)/python benchmarks/soak.py

$(VENV)/%.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
