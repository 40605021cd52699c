PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/.ready

# These reach every dependency.
QUICK ?= tests/io tests/data tests/test_pins.py tests/api/test_report.py tests/api/test_run_folder.py \
	tests/inference/test_sampler.py tests/datasets/test_acclaim.py

.PHONY: demo test docs oldest lint wheel install

demo: $(READY)
	$(BIN)/hybridsde demo

# Many tests start a process, which would compile the modules anew where Python may not write its bytecode.
test: lint wheel docs
	$(BIN)/python -m compileall -q hybridsde
	$(BIN)/pytest -q -n 2 --dist worksteal

# The manual as a site, in site/. A broken link or a name that the API lacks fails the build.
docs: $(READY)
	$(BIN)/mkdocs build --strict

# The quick tests, with every dependency at its declared lower bound. PYTHON should be the oldest supported one.
oldest:
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) .ci/oldest.py > .venv-oldest/bounds.txt
	.venv-oldest/bin/pip install --quiet --requirement .venv-oldest/bounds.txt --editable . hypothesis pytest
	.venv-oldest/bin/pytest -q $(QUICK)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(READY)
	bash .ci/check-wheel $(BIN)/python

install: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev,docs]'
	touch $@
