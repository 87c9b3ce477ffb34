PYTHON ?= python3
HOST ?= 127.0.0.1
PORT ?= 8000
WORKERS ?= 1
BIN := .venv/bin
# Without cached bytecode, each process spends seconds compiling its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run demo test lint bench lock

run: .venv/service
	@exec $(BIN)/banditd serve --host $(HOST) --port $(PORT) --workers $(WORKERS)

demo: PORT = 8001
demo: .venv/service
	@exec $(BIN)/banditd demo --port $(PORT)

test: .venv/development node_modules/.package-lock.json
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/development node_modules/.package-lock.json
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	npm run --silent lint

bench: .venv/development
	$(BIN)/python -m benchmarks.speed $(ARGS)

lock: $(BIN)/uv
	$(BIN)/uv pip compile -q --upgrade --universal --python-version 3.15 --no-header pyproject.toml -o requirements.lock
	$(BIN)/uv pip compile -q --upgrade --universal --python-version 3.15 --no-header pyproject.toml --all-extras \
		--group dev -c requirements.lock -o requirements-dev.lock

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "banditd needs Python 3.15 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q --disable-pip-version-check uv

.venv/service: requirements.lock pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --compile-bytecode --python .venv -r requirements.lock -e .
	@touch $@

.venv/development: requirements-dev.lock pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q --compile-bytecode --python .venv -r requirements-dev.lock -e .
	@touch $@

node_modules/.package-lock.json: package.json package-lock.json
	npm ci --no-audit --no-fund
