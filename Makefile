# Every target sets up what it needs. For another torch or Python, give it an environment of its own:
#   make test TORCH=2.14.1 PYTHON=python3.13 VENV=.venv-newest
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.ready-torch-$(TORCH)
READY := $(VENV)/.ready-dev

export PATH := $(abspath $(BIN)):$(PATH)

.PHONY: demo test own-copy test-slow test-gpu test-site coverage bench docs preview lab hooks nb export lint fresh

demo: $(INSTALLED)
	$(BIN)/python .ci/demo.py

# nbdev_test does not export, and notebooks import each other through the package.
test: export
	OMP_NUM_THREADS=1 $(BIN)/nbdev_test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -rs -m accelerator --second-device

own-copy: export
	OMP_NUM_THREADS=1 $(BIN)/python .ci/own_copy.py

# One notebook: make nb NB=base/frames
nb: export
	$(BIN)/python .ci/own_copy.py "$(NB)"

# ARGS goes to JupyterLab, as in: make lab ARGS="--no-browser --port 9000"
lab: $(VENV)/.ready-lab $(if $(wildcard .git),hooks)
	$(BIN)/jupyter lab --ip 127.0.0.1 --ServerApp.root_dir=nbs \
		--FileContentsManager.pre_save_hook=nbdev.clean.clean_jupyter $(ARGS)

# nbdev's merge driver, for this clone alone. By its full path, so that git needs no activated environment.
hooks: $(READY)
	git config merge.nbdev-merge.name "merge notebooks cell by cell"
	git config merge.nbdev-merge.driver "'$(abspath $(BIN))/nbdev_merge' %O %A %B %P"

# This and `bench` download distilgpt2 from the Hugging Face hub.
test-slow: export
	$(BIN)/nbdev_test --flags slow
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m slow

coverage: export
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --cov --cov-report=term-missing:skip-covered --cov-fail-under=95

bench: export
	$(BIN)/python .ci/run_notebook.py nbs/benchmarks.ipynb --flags bench --save

test-gpu: export
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('make test-gpu needs a CUDA device')"
	$(BIN)/pytest -q -m accelerator

docs: export
	bash .ci/docs.sh

# It needs Chromium or Chrome.
test-site: docs $(VENV)/.ready-browser
	$(BIN)/pytest -q -n 2 -m site tests/browser

preview: export
	bash .ci/docs.sh preview $(ARGS)

export: $(READY)
	$(BIN)/nbdev_export

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fresh: $(READY)
	$(BIN)/python .ci/check_fresh.py

$(INSTALLED): settings.ini setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.ready-*
	$(BIN)/python -m pip install -q torch==$(TORCH) -e .
	touch $@

# fastai is a peer in tests and benchmarks; its own requirements would replace torch.
$(READY): $(INSTALLED)
	$(BIN)/python -m pip install -q torch==$(TORCH) -e ".[dev]"
	$(BIN)/python -m pip install -q --no-deps fastai==2.8.7
	echo "$(CURDIR)/.ci" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/tensorkit-site.pth"
	touch $@

$(VENV)/.ready-lab: $(READY)
	$(BIN)/python -m pip install -q jupyterlab
	touch $@

$(VENV)/.ready-browser: $(READY)
	$(BIN)/python -m pip install -q playwright
	touch $@
