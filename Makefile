# libtorch and the Python helpers live in .venv. Set LIBTORCH to use another build of libtorch 2.11.0.
PYTHON ?= python3
VENV := .venv
FIXTURES := target/fixtures
DEVICE_TESTS := engine::tests:: numbers:: objectives:: online:: generation:: distillation:: adapters:: base_models:: families:: checkpoints:: offload
TORCH := $(if $(LIBTORCH),,$(VENV)/.build)

.PHONY: build setup demo sim test test-on-device lint wheel bench bench-sim bench-exchange gpu-check

build: $(TORCH)
	cargo build --release --locked

include tests/sim/sim.mk

sim: build $(SIMULATOR)

setup: $(VENV)/.test

demo: build
	target/release/zrl dpo recipes/smollm2-135m.toml --ranks 2 --set train.device=cpu --set output.dir=runs/demo --overwrite

test: sim $(FIXTURES)/.made
	ZRL_TEST_DEVICE=cpu cargo test --release --locked
	$(MAKE) test-on-device ZRL_TEST_DEVICE=sim
	$(VENV)/bin/pytest
	$(VENV)/bin/python -m tests.campaigns.faults --faults 13 --seed 1 --commands dpo grpo serve
	$(VENV)/bin/python -m tests.campaigns.out_of_memory --failures 15
	$(VENV)/bin/python -m scripts.count_launches --kernels auto
	$(VENV)/bin/python -m scripts.count_decoding
	$(VENV)/bin/python -m scripts.check_kernel_counts
	$(VENV)/bin/python -m scripts.manual.scaling_table --check

# The tests of numbers, on the device that ZRL_TEST_DEVICE names: cpu, sim or cuda.
test-on-device: sim $(FIXTURES)/.made
	cargo test --release --locked --lib --test cli -- $(DEVICE_TESTS)

lint: setup
	cargo fmt --check
	cargo clippy --release --locked --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" cargo doc --release --locked --no-deps --lib
	$(VENV)/bin/ruff check examples packaging python scripts tests
	$(VENV)/bin/ruff format --check examples packaging python scripts tests
	$(VENV)/bin/mypy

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
