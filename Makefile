PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-gpu lint bench chaos load docs clean

demo: $(READY)  ## Label FILE (by default, sample reviews) with a sharded model.
	$(BIN)/python deploy/jobs/classify.py $(if $(FILE),"$$FILE") $(ARGS)

# The tests start hundreds of processes. Where Python may not write bytecode, each would compile raypar again.
test: $(READY)
	$(BIN)/python -m compileall -q raypar tests
	$(BIN)/python -m pytest $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -m pytest tests/gpu -s $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(PIP) --editable ".[bench]"
	$(BIN)/python -m tests.bench $(ARGS)

chaos: $(READY)
	$(BIN)/python -m tests.chaos --faults 1000 $(ARGS)

load: $(READY)
	$(BIN)/python -m tests.load $(ARGS)

docs: $(READY)
	$(BIN)/python docs/reference.py
	$(BIN)/raypar layout tp=4,dp=2,pp=2 --svg > docs/layout.svg
	$(BIN)/python -m tests.notebook.test_notebooks

clean:
	rm -rf .venv build dist

# Megatron-Core is only the tests' oracle, and imports on a CPU without its own dependencies.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --no-compile --editable ".[test,lint]"
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests|testing/_internal)/' .venv/lib || true  # On all cores; pip uses one.
	$(PIP) --no-deps megatron-core
	touch $@
