PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUBS ?= .
# Test processes. Most tests wait for servers to start, so two fit on two cores.
JOBS ?= 2

.PHONY: run test cluster-test lint format stubs

# One tile in place of nine, each of which takes seconds on a CPU.
run: $(VENV)/.installed
	$(BIN)/chiasm ask HuggingFaceTB/SmolVLM-256M-Instruct "Describe this picture in one sentence." \
		--image examples/house.png --max-dynamic-patch 1

# Threads of several tests that wait for each other on busy cores are far slower than one each.
# xdist would run the files with the fewest tests last, and the soak would then run alone.
test: $(VENV)/.group-test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=$(JOBS) --dist=loadfile \
		--no-loadscope-reorder $(ARGS)

# Builds the images, and runs the chart on a real node in a virtual machine. It needs root.
cluster-test: $(VENV)/.group-test
	bash -ec 'source .ci/tools; source tests/cluster/tools; $(BIN)/python -m tests.cluster $(VENV)/cluster'

lint: $(VENV)/.group-test $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(VENV)/.group-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

stubs: $(VENV)/.group-lint
	$(BIN)/python -m grpc_tools.protoc -I protos --python_out=$(STUBS) --pyi_out=$(STUBS) \
		--grpc_python_out=$(STUBS) protos/chiasm/v1/*.proto

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --editable .
	touch $@

$(VENV)/.group-%: $(VENV)/.installed
	$(BIN)/pip install --group $*
	touch $@
