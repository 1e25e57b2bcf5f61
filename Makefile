PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# Installing compiles no bytecode, so Python must keep what it compiles on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench docs lock

demo: $(INSTALLED)
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		recipes/dpo_personal.py --preset cpu --output_dir runs/demo

# A test that uses `accelerate launch` gets a thread per core, which must not spin while other tests run.
test: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile -ra

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.scoring $(ARGS)

# Regenerates docs/api.md and docs/commands.md from the source.
docs: $(INSTALLED)
	$(BIN)/python -m scripts.generate_reference

# Resolves every dependency, direct or not, to its latest allowed release.
LOCK := $(BIN)/uv pip compile pyproject.toml --upgrade --python-version 3.14 --no-annotate --quiet \
	--custom-compile-command 'make lock'
lock: $(INSTALLED)
	$(LOCK) --extra dev --universal --output-file constraints.txt
	$(LOCK) --extra vllm --extra deepspeed --python-platform x86_64-manylinux_2_34 --output-file constraints-vllm.txt

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
