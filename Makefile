# Every target does its own set-up, in .venv.
#
#   make demo     four ranks solve a heat equation
#   make test     the test suite; ARGS goes to pytest
#   make bench    aiompi beside mpi4py; ARGS goes to aiompi.bench
#   make fuzz     each fuzzer for FUZZ_SECONDS, from a random seed
#   make soak     mixed traffic for SOAK_SECONDS; ARGS goes to tests/recovery/soak.py
#   make lint     ruff, mypy on the package and the manual's examples, and import-linter
#   make docs     the manual and the API reference as a site, in build/site
#   make dist     the sdist, and a manylinux wheel for the Python of .venv, in dist
#   make clean    remove what was built, but keep .venv
#
#   make test-slow      the long tests that `make test` leaves out
#   make test-matrix    the suite on each Python, and with the lowest dependencies; or on MATRIX
#   make test-gpu       tests/gpu on a real GPU, with each of GPU_LIBRARIES, which you install in .venv
#
# These three need root, and install the Debian packages that are missing. Nothing may skip.
#
#   make test-hosts     jobs under both mpiexecs, and through sshd between two network namespaces
#   make test-cluster   those, and jobs under Slurm and torchrun
#   make test-aarch64   the C code's tests for aarch64, under qemu
#
# BUILD_AIOMPI=all|leaf|none and CFLAGS choose what is compiled, and how: see setup.py.

PYTHON ?= python3
GPU_LIBRARIES ?= torch cupy numba
FUZZ_SECONDS ?= 60
SOAK_SECONDS ?= 600
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The compiled target builds the modules, so that pip need not.
INSTALL_EDITABLE := BUILD_AIOMPI=none $(INSTALL) --no-build-isolation --editable
# $(call need_debian,PACKAGES)
need_debian = [ $$(dpkg -s $1 2> /dev/null | grep -c 'ok installed$$') = $(words $1) ] || \
	{ apt-get update && apt-get install --yes --no-install-recommends $1; }
PEERS := .venv/peers/mpich/.ready .venv/peers/openmpi/.ready
HOST_PACKAGES := iproute2 libfabric1 openssh-client openssh-server
SLURM_PACKAGES := libpmix-dev munge slurm-client slurmctld slurmd
AARCH64_PACKAGES := gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user

.PHONY: demo test test-slow test-matrix test-gpu test-hosts test-cluster test-aarch64
.PHONY: bench fuzz soak lint docs dist clean compiled
.NOTPARALLEL:

demo: compiled
	$(BIN)/python -m aiompi.launch -n 4 examples/heat.py

test: .venv/.dev .venv/peers/mpich/.ready compiled
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses=2 -m "not slow" $(ARGS)

test-slow:
	$(MAKE) test ARGS="-m slow $(ARGS)"

test-matrix:
	bash .ci/matrix $(MATRIX)

test-gpu: .venv/.dev compiled
	GPU_LIBRARIES='$(GPU_LIBRARIES)' $(BIN)/python -m pytest tests/gpu $(ARGS)

test-hosts: .venv/.dev $(PEERS) compiled
	$(call need_debian,$(HOST_PACKAGES))
	CLUSTER_TESTS=hosts $(BIN)/python -m pytest tests/cluster $(ARGS)

test-cluster: .venv/.dev $(PEERS) .venv/peers/torch/.ready compiled
	$(call need_debian,$(HOST_PACKAGES) $(SLURM_PACKAGES))
	CLUSTER_TESTS=schedulers $(BIN)/python -m pytest tests/cluster $(ARGS)

test-aarch64: .venv/.runtime
	$(call need_debian,$(AARCH64_PACKAGES))
	bash .ci/aarch64

bench: .venv/.dev $(PEERS) compiled
	$(BIN)/python -m aiompi.bench --peer mpich=.venv/peers/mpich --peer openmpi=.venv/peers/openmpi $(ARGS)

fuzz: .venv/.dev compiled
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/python -m pytest tests/fuzz $(ARGS)

soak: .venv/.dev .venv/peers/mpich/.ready compiled
	$(BIN)/python -m tests.recovery.soak --seconds $(SOAK_SECONDS) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/python -m tests.docs.typecheck
	$(BIN)/lint-imports

docs: .venv/.docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build

# The wheel is built from the sdist. auditwheel tags it with the oldest glibc that can load it.
dist: .venv/.dist
	rm -rf dist build/dist
	BUILD_AIOMPI=all $(BIN)/python -m build --no-isolation --outdir build/dist
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist
	$(BIN)/twine check --strict dist/*

clean:
	rm -rf build dist .*_cache
	find aiompi examples tests \( -name '*.so' -o -name __pycache__ \) -prune -exec rm -rf {} +

# Always asked: only setup.py knows what is stale, and it answers within a second or two.
# It copies back just the modules that are wanted, so none is left from another BUILD_AIOMPI.
compiled: .venv/.runtime
	find aiompi -name '*.so' -delete
	$(BIN)/python setup.py --quiet build_ext --inplace
	$(BIN)/python -m compileall -q aiompi

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
		< pyproject.toml > .venv/build-requirements.txt
	$(INSTALL) --requirement .venv/build-requirements.txt
	$(INSTALL_EDITABLE) .
	touch $@

.venv/.dev .venv/.dist .venv/.docs: .venv/.%: .venv/.runtime
	$(INSTALL_EDITABLE) '.[$*]'
	touch $@

# Only the tests that run torchrun put it on their path.
.venv/peers/torch/.ready: | .venv/.runtime
	$(INSTALL) --upgrade --target $(@D) torch==2.13.0
	touch $@

include peers.mk
