# `make run` and `make test` each set up what they need.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/installed
FETCHED := $(VENV)/oracles/fetched
# Tests read a few files from these wheels. None is installed, so any machine can take these builds.
ORACLES := auto-gptq==0.7.1 litellm==1.114.2 scikit-image==0.26.0 trl==1.20.0 \
	--python-version 3.11 --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64
# The tests look here, and then on the PATH.
TOOLS := $(VENV)/tools

# The oldest Triton that we support, and the one that our CUDA build of torch pins.
OLDEST_TRITON := 3.6.0
PINNED_TRITON := 3.7.1

.PHONY: run test test-long tools schema simulate soak lint bench

run: $(INSTALLED)
	exec $(BIN)/seriatim serve $(MODEL) $(ARGS)

# The two halves share the cores, so a kernel's idle threads must sleep and not spin.
test: lint $(FETCHED) build-triton-$(OLDEST_TRITON)
	OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-long: $(FETCHED) test-triton-$(OLDEST_TRITON) test-triton-$(PINNED_TRITON)
	$(BIN)/pytest -m long --timeout 1800 $(ARGS)

# Under that Triton, the kernels pass the interpreter.
test-triton-%: build-triton-%
	PYTHONPATH=$(VENV)/triton-$* $(BIN)/pytest -q -n 2 tests/kernels -k "triton or interpreted"

# Under that Triton, they build for an H100.
build-triton-%: $(INSTALLED)
	test -d $(VENV)/triton-$* || $(BIN)/pip install --quiet --no-deps --target $(VENV)/triton-$* triton==$*
	PYTHONPATH=$(VENV)/triton-$* $(BIN)/seriatim check-gpu --compile-only --model toy-experts \
		--targets 90 --dtypes bfloat16 --out $(VENV)/triton-$*/results.jsonl

tools: | $(INSTALLED)
	@command -v micromamba >/dev/null || { echo "make tools needs micromamba" >&2; exit 1; }
	test -x $(TOOLS)/bin/redis-server || micromamba create --yes --quiet --prefix "$(CURDIR)/$(TOOLS)" \
		--override-channels --channel conda-forge kubernetes-helm kubernetes-client kubernetes-server etcd prometheus \
		redis-server

schema: $(INSTALLED)
	$(BIN)/python -m seriatim.cluster.deploy.chart_schema helm/values.schema.json

simulate: $(INSTALLED)
	$(BIN)/python -m tests.simulator $(or $(ARGS),--seeds 100000)

soak: $(INSTALLED)
	$(BIN)/python -m tests.soak $(ARGS)

# mypy and import-linter cannot follow setuptools' package-dir, so they get a folder of links laid out as the wheel is.
lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/mypy/seriatim
	for part in cluster workers kernels; do ln -sfn "$(CURDIR)/$$part" $(VENV)/mypy/seriatim/$$part; done
	ln -sf "$(CURDIR)"/public/*.py $(VENV)/mypy/seriatim/
	cd $(VENV)/mypy && ../bin/mypy --config-file ../../pyproject.toml -p seriatim
	rm $(VENV)/mypy/seriatim/__init__.py # import-linter takes the three as roots only inside a namespace package.
	cd $(VENV)/mypy && ../bin/lint-imports --no-cache ../../pyproject.toml

bench: $(INSTALLED)
	$(BIN)/python benchmarks/against_transformers.py $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Seriatim needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(FETCHED): Makefile | $(INSTALLED)
	$(BIN)/pip download --quiet --no-deps --dest $(@D) $(ORACLES)
	touch $@
