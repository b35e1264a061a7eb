PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# The oldest and the newest that pyproject.toml allows. Each Ray is tried on another Python, as PYTHON-RAY.
TORCHES ?= 2.11.0 2.14.1
RAYS ?= 3.12-2.56.0 3.13-2.61.0
RAY_SUITES := tests/world tests/coordinator/test_recovery.py tests/state tests/serve tests/data/test_ray_data.py
TORCH_SUITES := tests/comm/test_torch.py tests/comm/test_ddp.py tests/comm/test_conformance.py tests/coordinator/test_recovery.py tests/comm/test_transports.py \
	tests/gpu/test_failures.py tests/gpu/test_collectives.py
# All that someone with GPUs would touch.
SIMULATED_SUITES := tests/cli tests/comm tests/compat tests/data tests/gpu tests/nn tests/notebook tests/planner tests/rank tests/serve \
	tests/state tests/worker tests/world tests/test_docs.py

.PHONY: demo compiled test test-unit test-quick test-long test-gpu test-simulated test-scale test-models test-torch test-versions lint bench bench-gpu chaos load docs clean

demo: $(READY)  ## Label FILE (by default, sample reviews) with a sharded model.
	$(BIN)/python deploy/jobs/classify.py $(if $(FILE),"$$FILE") $(ARGS)

# The tests start hundreds of processes. Where Python may not write bytecode, each would compile raypar again.
compiled: $(READY)
	$(BIN)/python -m compileall -q raypar tests

test: compiled
	$(BIN)/python -m pytest $(ARGS)

test-unit: compiled
	$(BIN)/python -m pytest --tier unit $(ARGS)

test-quick: compiled
	$(BIN)/python -m pytest --tier quick $(ARGS)

test-long: compiled
	$(BIN)/python -m pytest --long $(ARGS)

test-gpu: compiled
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU. make test runs these tests on a simulated one.')"
	$(BIN)/python -m pytest tests/gpu -s $(ARGS)

test-simulated: compiled
	$(BIN)/python -m tests.standin $(BIN)/python -m pytest --long $(or $(ARGS),$(SIMULATED_SUITES))

test-scale: compiled
	$(BIN)/python -m tests.scale.limits

test-models: compiled
	$(BIN)/python -m tests.architectures $(ARGS)

test-torch: compiled
	$(BIN)/python -m tests.torch_suite $(ARGS)

test-versions: $(TORCHES:%=.venvs/torch-%/.ready) $(RAYS:%=.venvs/ray-%/.ready)
	for torch in $(TORCHES); do .venvs/torch-$$torch/bin/python -m pytest $(TORCH_SUITES) $(ARGS) || exit; done
	for ray in $(RAYS); do .venvs/ray-$$ray/bin/python -m pytest $(RAY_SUITES) $(ARGS) || exit; done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(PIP) --editable ".[bench]"
	$(BIN)/python -m tests.bench $(ARGS)

bench-gpu: $(READY)
	$(BIN)/python -m tests.bench.gpu

chaos: $(READY)
	$(BIN)/python -m tests.chaos --faults 1000 $(ARGS)
	$(BIN)/python -m tests.state.chaos --faults 10000 $(ARGS)
	$(BIN)/python -m tests.state.programs --programs 2000 $(ARGS)
	$(BIN)/python -m tests.standin $(BIN)/python -m tests.state.programs --programs 2000 $(ARGS)

load: $(READY)
	$(BIN)/python -m tests.load $(ARGS)

docs: $(READY)
	$(BIN)/python docs/reference.py
	$(BIN)/raypar layout tp=4,dp=2,pp=2 --svg > docs/layout.svg
	$(BIN)/python -m tests.notebook.test_notebooks
	$(BIN)/python docs/pictures.py

clean:
	rm -rf .venv .venvs build dist

# Megatron-Core is only the tests' oracle, and imports on a CPU without its own dependencies.
# compileall uses all cores, where pip uses one. CI compiles only what it imports.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) --no-compile --editable ".[test,lint]"
	$(if $(CI),,$(BIN)/python -m compileall -qq -j 0 -x '/(tests|testing/_internal)/' .venv/lib || true)
	$(PIP) --no-deps megatron-core
	touch $@

.venvs/torch-%/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -v '^torch==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt torch==$* pytest pytest-timeout --editable .
	touch $@

# Serve 2.56 cannot read its own configs with protobuf 7, though it allows that.
.venvs/ray-%/.ready: pyproject.toml constraints.txt
	python$(firstword $(subst -, ,$*)) -m venv $(@D)
	grep -v '^ray==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/constraints.txt ray==$(lastword $(subst -, ,$*)) \
		"protobuf<7" datasets httpx hypothesis openai pexpect pytest pytest-timeout perfetto sentence-transformers tensordict \
		"ray[client,tune]" --editable ".[data,images,serve,trl]"
	touch $@
