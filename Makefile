PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --maxprocesses 4

.PHONY: demo test test-all test-gpu test-oldest lint format docs

demo: .venv/has-recurl
	@mkdir -p runs; out=$$(mktemp -d runs/demo-XXXX); set -ex; \
	$(BIN)/recurl train recurl/CartPoleNoVel-v0 --seed 0 --stop-at-return 475 --out $$out/with-memory; \
	$(BIN)/recurl train recurl/CartPoleNoVel-v0 --seed 0 --core none --out $$out/no-memory; \
	$(BIN)/recurl eval $$out/with-memory $$out/no-memory
	@echo "The most that an episode can return is 500."

test: .venv/has-dev
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)

# Every algorithm with every core on an accelerator. DEVICE=pretend needs none.
test-gpu: .venv/has-dev
	RECURL_TEST_DEVICE=$(DEVICE) $(BIN)/pytest -q tests/devices

# Every lower bound in pyproject.toml but PyTorch's, the extras' too, in an environment of its own.
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) tests/oldest.py > .venv-oldest/constraints.txt
	.venv-oldest/bin/pip install -q -c .venv-oldest/constraints.txt -e '.[all,test]'
	OMP_NUM_THREADS=1 NUMBA_CACHE_DIR=$(CURDIR)/.venv-oldest/kernels .venv-oldest/bin/pytest -q -n auto --maxprocesses 4

lint: docs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/has-dev
	$(BIN)/python docs/tools/assemble.py
	$(BIN)/zensical build --clean --strict

format: .venv/has-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

.venv/has-recurl: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	@echo "Installing recurl and PyTorch into .venv; this takes a few minutes."
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/has-dev: .venv/has-recurl
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
