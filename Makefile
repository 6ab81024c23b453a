PYTHON ?= python3
BIN := .venv/bin
# The directory with the full MNIST files, the tuning suite and the reference cases. Tests that need it are skipped without it.
export HPO_SHARED ?= $(abspath ../shared)

.PHONY: install demo smoke test test-quick test-extended test-slow test-ray test-slurm test-frameworks lint check-install soak bench bench-quality bench-wall-clock bench-gpu schema

install: .venv/.installed

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# pip would compile on one core, and the libraries' own tests too. As under pip, a file that fails to compile is skipped.
.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]'
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib
	touch $@ .venv/.installed

demo: .venv/.installed
	$(BIN)/hpo run manifests/multi_frequency.yaml

smoke: .venv/.installed
	$(BIN)/hpo run manifests/smoke.yaml

# The tests start many processes, each of which would compile the package again where Python may not save bytecode.
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q hpo_cli
	$(BIN)/pytest --numprocesses 3 --dist worksteal

test-quick: .venv/.installed-dev
	$(BIN)/pytest -m quick

test-extended: .venv/.installed-dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'extended and not ray and not slow and not frameworks'

# One of these starts Ray, so they run in the namespace that test-ray uses.
test-slow: .venv/.installed-dev
	sh tests/isolated.sh $(BIN)/pytest -m slow

# A starting Ray node probes cloud metadata addresses, so it runs in a network namespace with only loopback.
test-ray: .venv/.installed-dev
	sh tests/isolated.sh $(BIN)/pytest -m 'ray and not slow'

# Needs Slurm and munge, such as Debian's slurm-wlm. It starts its own, and Ray inside a job.
test-slurm: .venv/.installed-dev
	sh tests/isolated.sh $(BIN)/pytest -m slurm

# wandb sends telemetry by default, so it runs in the same kind of namespace.
test-frameworks: .venv/.installed-dev .venv/.installed-frameworks
	sh tests/isolated.sh $(BIN)/pytest -m frameworks

# A nested numpy call can cost mypy a minute. `mypy --line-checking-stats FILE` finds it; assign the inner call to an annotated variable.
lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-install: .venv/.installed
	bash .ci/check-install

soak: .venv/.installed
	$(BIN)/python benchmarks/soak.py

# Live training against Optuna's default. It needs no HPO_SHARED.
bench-quality: .venv/.installed-dev
	$(BIN)/python benchmarks/training.py headline --seeds 16

# It resumes from build/wall-clock. Delete the hpo-*.json files there to measure hpo again.
bench-wall-clock: .venv/.installed-bench .venv/.installed-frameworks
	$(BIN)/python benchmarks/wall_clock.py

bench-gpu: .venv/.installed-bench .venv/.installed-frameworks
	$(BIN)/python benchmarks/gpu_packing.py --mnist '$(HPO_SHARED)/mnist'

bench: .venv/.installed-bench soak bench-wall-clock
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/python_api.py
	$(BIN)/python benchmarks/file_tracking.py
	$(BIN)/python benchmarks/mnist.py --mnist '$(HPO_SHARED)/mnist' --repeats 5
	$(BIN)/python benchmarks/steering.py
	$(BIN)/python benchmarks/page.py
	sh tests/isolated.sh $(BIN)/python benchmarks/pbt.py
	$(BIN)/python benchmarks/training.py --suite '$(HPO_SHARED)/benchmarks'
	$(BIN)/python benchmarks/ablation.py --suite '$(HPO_SHARED)/benchmarks'
	$(BIN)/python benchmarks/goals.py --suite '$(HPO_SHARED)/benchmarks'
	$(BIN)/python benchmarks/quality.py --suite '$(HPO_SHARED)/benchmarks' --recorded-peers suite robust --first-seed 1000

schema: .venv/.installed
	$(BIN)/hpo schema > hpo.schema.json
