# Everything installs itself into a virtual environment. It needs Python 3.11+ and make.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
COMPILED := $(abspath $(VENV))/compiled
PIP := $(BIN)/python -m pip install -qq --no-compile
SETUP := pyproject.toml setup.py $(wildcard hetmem/_cores/*.[ch] plugins/*/*.c) $(VENV)/has-pip

# Installing compiles no bytecode, since most is never used. The rest must be kept when it is made.
unexport PYTHONDONTWRITEBYTECODE
export HETMEM_VENV := $(abspath $(VENV))

ifeq ($(shell uname -sm),Linux x86_64)
BACKENDS := opencl sycl
# The two OpenCL accelerators are Intel's runtime and PoCL.
EXPECT := cpu:0,cpu:1,multicore,sycl,opencl,opencl:1
# Intel's GPUs are simulated wherever the tools are. In CI, and as root, their lack is an error.
SIMULATES := $(or $(CI),$(filter 0,$(shell id -u)),$(shell command -v ocloc >/dev/null && command -v micromamba))
else
BACKENDS := opencl
EXPECT := cpu:0,cpu:1,multicore,opencl
endif
ifeq ($(shell nvidia-smi -L >/dev/null 2>&1 && echo yes),yes)
BACKENDS += cuda
EXPECT := $(EXPECT),cuda
endif

.PHONY: run backends test lint pytest tox compiled targets bench clean
.NOTPARALLEL:

# What each placement costs on every accelerator here. Try ARGS="data.npy".
run: backends
	$(BIN)/hetmem compare $(ARGS)

backends: $(VENV)/has-core
	@for backend in $(BACKENDS); do \
	    $(MAKE) --silent $(VENV)/extra-$$backend \
	    || echo "The $$backend backend did not install. Going on without it."; \
	done

# tox's `compiled` runs the runtime's tests on these accelerators, so `test` need not do it twice.
test: REPEATS := -k 'not (runtime and not interpreted and (multicore or cpu:1 or discrete-))'
test: lint pytest
	$(BIN)/tox run-parallel --parallel 2 --parallel-no-spinner -m quick $(if $(SIMULATES),,--skip-env intel)

lint: $(VENV)/has-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: $(VENV)/has-tools
	HETMEM_EXPECT="$${HETMEM_EXPECT-$(EXPECT)}" $(if $(CI),HETMEM_EXPECT_BROWSER=1) \
	    $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(REPEATS) $(ARGS)

tox: $(VENV)/has-tools
	$(BIN)/tox run $(ARGS)

# An editable install runs the launch path as Python, so what is timed is a compiled copy.
compiled: backends
	$(PIP) --no-deps --upgrade --target $(COMPILED) .

# Try ARGS="everyday --accelerator cuda".
targets: compiled
	PYTHONPATH=$(COMPILED):. $(BIN)/python -P -m benchmarks.targets $(ARGS)

bench: compiled $(VENV)/extra-bench
	$(BIN)/asv machine --yes
	ASV_PYTHONPATH=$(COMPILED) $(BIN)/asv run --python=same --set-commit-hash HEAD \
	    --show-stderr --record-samples $(ARGS)
	$(BIN)/hetmem report --html .asv/report.html --csv .asv/report.csv

clean:
	rm -rf $(VENV) .tox build dist *.egg-info
	find hetmem plugins -name '*.so' -delete

$(VENV)/has-pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
	    || { echo "hetmem needs Python 3.11 or later. Name one: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(PIP) "pip>=25.1"
	@touch $@

$(VENV)/has-core: $(SETUP)
	$(PIP) --editable .
	@touch $@

$(VENV)/extra-%: $(SETUP)
	@echo "Installing the $* extra$(if $(filter sycl,$*), (1.5 GB: this takes a few minutes))"
	$(PIP) --editable ".[$*]"
	@touch $@

# The cuda extra brings NVRTC, which checks generated code with no GPU.
$(VENV)/has-tools: $(SETUP) .ci/debian-packages
	sh .ci/debian-packages
	$(PIP) --editable ".[dpnp,opencl,cuda,dask,bench,test]" --group lint --group dev
	grep -qs pocl /etc/OpenCL/vendors/*.icd || $(PIP) "pyopencl[pocl]"
	@touch $@ $(VENV)/has-core $(foreach extra,sycl opencl cuda bench,$(VENV)/extra-$(extra))
