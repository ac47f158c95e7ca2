PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: test lint bench demo

# The two workers share the cores, so an idle OpenMP thread must sleep instead of spinning.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest tests --numprocesses 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

demo: .venv/runnable
	$(BIN)/hrvrl-fast demo

bench: .venv/installed
	$(BIN)/pytest --benchmark-only

.venv/runnable: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# grad-cam, a test oracle, asks for opencv-python, which would overwrite the headless build.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps grad-cam
	touch $@ .venv/runnable
