PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test setup lint install-check

demo: $(READY)
	rm -rf runs/demo
	$(BIN)/paceline train ppo CartPole-v1 --steps 100000 --seed 0 --out runs/demo
	$(BIN)/paceline evaluate runs/demo

test: $(READY)
	$(BIN)/pytest -q -n auto --maxprocesses 4

setup: $(READY)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Slow, and downloads gigabytes, so CI leaves it out. docs/installing.md explains the variables.
install-check:
	$(PYTHON) tests/install/check.py $(CHECKS) $(if $(PYTHONS),--pythons $(PYTHONS)) $(if $(WORK),--work "$(WORK)")

$(READY): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Paceline needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[atari,box2d,dask,mujoco,onnx,report,tensorboard,tune,video,dev]"
	touch $@
