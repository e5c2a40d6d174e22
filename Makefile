PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

TESTS := $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
# The tests start many processes, which would each compile the package's source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all setup lint install-check test-processors

demo: $(READY)
	rm -rf runs/demo
	$(BIN)/paceline train ppo CartPole-v1 --steps 100000 --seed 0 --set compile_env=true --out runs/demo
	$(BIN)/paceline evaluate runs/demo

test: $(READY)
	$(TESTS)

# With the slowest tests, and the cases that repeat one for further algorithms and spaces. Run it before a release.
test-all: $(READY)
	$(TESTS) --every-case

setup: $(READY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The kernels as other processors would get them. The last has AVX-512's vector sizes, in AVX2's instructions.
KERNEL_TESTS := $(BIN)/pytest -q tests/engine tests/experience --ignore tests/engine/test_jit.py
test-processors: $(READY)
	NUMBA_CPU_NAME=generic $(KERNEL_TESTS)
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma $(KERNEL_TESTS)
	NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx512f,-avx512f,+avx,+avx2,+fma $(KERNEL_TESTS)

# Slow, and downloads gigabytes, so CI leaves it out. docs/installing.md explains the variables.
install-check:
	$(PYTHON) tests/install/check.py $(CHECKS) $(if $(PYTHONS),--pythons $(PYTHONS)) $(if $(WORK),--work "$(WORK)")

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Paceline needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[atari,box2d,dask,gym,minari,mlflow,mujoco,onnx,pettingzoo,report,tensorboard,tune,video,wandb,dev]"
	touch $@
