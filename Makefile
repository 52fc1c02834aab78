# Every target does its own set-up, in .venv.
#
#   make demo     four ranks solve a heat equation
#   make test     the test suite; ARGS goes to pytest
#   make bench    aiompi beside mpi4py; ARGS goes to aiompi.bench
#   make fuzz     each fuzzer for FUZZ_SECONDS, from a random seed
#   make soak     mixed traffic for SOAK_SECONDS; ARGS goes to tests/faults/soak.py
#   make lint     ruff, mypy and import-linter
#   make clean    remove what was built, but keep .venv
#
# BUILD_AIOMPI=all|leaf|none and CFLAGS choose what is compiled, and how: see setup.py.

PYTHON ?= python3
FUZZ_SECONDS ?= 60
SOAK_SECONDS ?= 600
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The compiled target builds the modules, so that pip need not.
INSTALL_EDITABLE := BUILD_AIOMPI=none $(INSTALL) --no-build-isolation --editable

.PHONY: demo test bench fuzz soak lint clean compiled
.NOTPARALLEL:

demo: compiled
	$(BIN)/python -m aiompi.launch -n 4 examples/heat.py

test: .venv/.dev .venv/peers/mpich/.ready compiled
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses=2 $(ARGS)

bench: .venv/.dev .venv/peers/mpich/.ready .venv/peers/openmpi/.ready compiled
	$(BIN)/python -m aiompi.bench --peer mpich=.venv/peers/mpich --peer openmpi=.venv/peers/openmpi $(ARGS)

fuzz: .venv/.dev compiled
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/python -m pytest tests/fuzz $(ARGS)

soak: .venv/.dev .venv/peers/mpich/.ready compiled
	$(BIN)/python -m tests.faults.soak --seconds $(SOAK_SECONDS) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

clean:
	rm -rf build dist .*_cache
	find aiompi examples tests \( -name '*.so' -o -name __pycache__ \) -prune -exec rm -rf {} +

# Always asked: only setup.py knows what is stale, and it answers within a second or two.
compiled: .venv/.runtime
	$(BIN)/python setup.py --quiet build_ext --inplace
	$(BIN)/python -m compileall -q aiompi

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
		< pyproject.toml > .venv/build-requirements.txt
	$(INSTALL) --requirement .venv/build-requirements.txt
	$(INSTALL_EDITABLE) .
	touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL_EDITABLE) '.[dev]'
	touch $@

include peers.mk
