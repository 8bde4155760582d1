# libtorch and the Python helpers live in .venv. Set LIBTORCH to use another build of libtorch 2.11.0.
PYTHON ?= python3
VENV := .venv
FIXTURES := target/fixtures
DEVICE_TESTS := engine::tests:: numbers:: objectives:: online:: sampler_correction:: generation:: distillation:: adapters:: base_models:: families:: checkpoints:: offload
TORCH := $(if $(LIBTORCH),,$(VENV)/.build)

# Cargo runs its own jobs, and would warn that it cannot reach make's.
CARGO := env -u MAKEFLAGS -u MFLAGS cargo
# Some tests sleep, so there is one more at a time than there are cores.
export RUST_TEST_THREADS ?= $(shell expr `nproc` + 1)
# Python would otherwise compile torch and transformers anew for each script.
unexport PYTHONDONTWRITEBYTECODE
SCRIPT := $(VENV)/bin/python -m

.PHONY: build setup demo sim prepare check test test-python test-on-device test-beside-python torchless-crates lint docs
.PHONY: wheel bench bench-sim bench-exchange gpu-check

build: $(TORCH)
	$(CARGO) build --release --locked

include tests/sim/sim.mk

sim: build $(SIMULATOR)

setup: $(VENV)/.test

demo: build
	target/release/zrl dpo recipes/smollm2-135m.toml --ranks 2 --set train.device=cpu --set output.dir=runs/demo --overwrite

# Builds all that the tests need.
prepare: sim $(FIXTURES)/.made

check: lint $(FIXTURES)/.made $(SIMULATOR)
	ZRL_TEST_DEVICE=cpu $(CARGO) test --release --locked --lib

# Downloads, single-threaded steps and tests that sleep each leave a core idle, so they run beside a compiler.
test:
	$(MAKE) --jobs 4 --output-sync prepare $(if $(wildcard target/release),,torchless-crates)
	$(MAKE) --jobs 2 --output-sync test-python test-beside-python
	ZRL_TEST_DEVICE=cpu $(CARGO) test --release --locked

# These take most of a cold build, and need not wait for torch's download.
torchless-crates:
	$(CARGO) build --release --locked --package polars-io --package tokenizers

# Nothing here has a short time limit, so it can take whatever the tests of Python leave of the cores.
# Each family's gradients are checked on the simulator. Its resuming and exports take minutes, so only the CPU checks those.
test-beside-python: prepare
	nice $(CARGO) test --release --locked --no-run
	nice $(MAKE) lint
	nice $(MAKE) test-on-device ZRL_TEST_DEVICE=sim SKIPPED_TESTS="families_resume mixtures_resume checkpoints_resume"

test-python: prepare
	$(VENV)/bin/pytest
	$(SCRIPT) tests.campaigns.faults --faults 15 --seed 1 --commands dpo dpo-experts dpo-context grpo serve
	$(SCRIPT) tests.campaigns.out_of_memory --failures 15
	$(SCRIPT) scripts.count_launches --kernels auto
	$(SCRIPT) scripts.count_decoding
	$(SCRIPT) scripts.check_kernel_counts
	$(SCRIPT) scripts.manual.scaling_table --check
	$(SCRIPT) scripts.manual.key_reference --check

# The tests of numbers, on the device that ZRL_TEST_DEVICE names: cpu, sim or cuda.
test-on-device: prepare
	$(CARGO) test --release --locked --lib --test cli -- $(DEVICE_TESTS) $(addprefix --skip ,$(SKIPPED_TESTS))

lint: setup
	cargo fmt --check
	$(CARGO) clippy --release --locked --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --release --locked --no-deps --lib
	$(VENV)/bin/ruff check examples packaging python scripts src tests
	$(VENV)/bin/ruff format --check examples packaging python scripts src tests
	$(VENV)/bin/mypy

docs: build
	$(SCRIPT) scripts.manual.scaling_table
	$(SCRIPT) scripts.manual.key_reference

wheel: $(VENV)/.wheel
	packaging/wheel.sh

# Options go in BENCH, as in: make bench BENCH="--data pairs.csv --workloads dpo"
bench: build $(VENV)/.bench
	$(VENV)/bin/python -u -m scripts.bench $(BENCH)

bench-exchange: $(TORCH)
	cargo test --release --locked --lib -- --ignored --nocapture exchanging_samples

bench-sim: sim $(FIXTURES)/.made
	$(VENV)/bin/python -u -m scripts.count_launches
	$(VENV)/bin/python -u -m scripts.count_decoding
	$(VENV)/bin/python -u -m scripts.check_kernel_counts --all

# Packs the check into a bundle for other machines, and runs it on this one's GPUs, or else on simulated ones.
# PARTS names some of its parts, as in: make gpu-check PARTS=quick
gpu-check: sim $(FIXTURES)/.made
	scripts/bundle.sh
	cd target/gpu-check && SIM_GPUS=$(or $(SIM_GPUS),2) $(abspath $(VENV))/bin/python -m scripts.gpu_check --output ../gpu-report \
		$(if $(shell nvidia-smi --list-gpus 2>/dev/null),,--zrl ../sim/zrl) $(PARTS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.build: requirements/build.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --no-compile --disable-pip-version-check -r $<
	ln -sfnr $(VENV)/lib/python3*/site-packages/torch $(VENV)/libtorch
	touch $@

$(VENV)/.bench: $(VENV)/.test
$(VENV)/.test $(VENV)/.bench $(VENV)/.wheel: $(VENV)/.%: requirements/%.txt $(VENV)/.build
	$(VENV)/bin/pip install --quiet --no-compile --disable-pip-version-check -r $<
	touch $@

$(FIXTURES)/.made: $(VENV)/.test $(wildcard tests/oracle/*.py) data/preferences.csv
	rm -rf $(FIXTURES)
	$(VENV)/bin/python -m tests.oracle $(FIXTURES)
	touch $@
