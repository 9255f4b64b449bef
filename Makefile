PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# Two test processes on two cores: more threads than that only get in each other's way.
ONE_THREAD := OMP_NUM_THREADS=1

LOCK ?= requirements.lock
COMPILE = $(BIN)/uv pip compile setup.py --quiet --python-version 3.11 --extra dev --extra datasets --extra tensorboard \
	--extra lora --extra wandb --extra mlflow --no-header --no-annotate $(LOCK_ARGS)
# The XLA tests spend their time in LLVM, which need not optimize steps that run a few times. XLA's own passes still run.
ON_XLA := $(ONE_THREAD) PJRT_DEVICE=CPU \
	XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
TRANSFORMERS_4 := .venv-transformers4
# The notebooks tokenize into a cache of their own, and leave the user's alone.
NOTEBOOKS := $(ONE_THREAD) FASTHUGS_CACHE="$(CURDIR)/build/cache" $(abspath $(BIN))/nbdev-test
NOT_TUTORIALS := --skip-folder-re tutorials
# Where the site is put together. nbdev would skip every file under a folder that is named _proc.
SITE := build/site

.PHONY: setup setup-xla demo docs test test-slow test-xla test-cuda bench-cuda lint check-export wheel export lock

setup: $(VENV)/.installed

$(VENV)/.installed: $(LOCK) settings.ini
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-deps -r $(LOCK)
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation -e .
	$(BIN)/python -m pip check
	touch $@

# The major version before ours, in which the tests load exports. Its torch is that of the environment.
$(TRANSFORMERS_4)/.installed: Makefile | setup
	rm -rf $(TRANSFORMERS_4)
	$(BIN)/python -m pip install --quiet --no-deps --target $(TRANSFORMERS_4) \
		transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2
	touch $@

demo: setup
	$(BIN)/fasthugs demo

# The notebooks, with the README and docs/ beside them. They keep no outputs, so a copy is run to make those.
# The tutorials are run by Jupyter itself, which updates their live tables in place.
docs: setup
	@command -v quarto >/dev/null && command -v lychee >/dev/null \
	|| { echo "make docs needs quarto and lychee on the PATH; see docs/architecture.md."; exit 1; }
	rm -rf $(SITE) && mkdir -p $(SITE) && cp -R nbs fasthugs pyproject.toml $(SITE)/
	export PATH="$(abspath $(BIN)):$$PATH" TQDM_DISABLE=1 && cd $(SITE) \
	&& $(NOTEBOOKS) --save $(NOT_TUTORIALS) && nbdev-proc-nbs \
	&& jupyter execute --inplace _proc/tutorials/*.ipynb
	cp -R docs CHANGELOG.md $(SITE)/_proc/
	for page in docs/*.md; do sed 's|](../nbs/|](../|g' $$page > $(SITE)/_proc/$$page; done
	sed 's|](nbs/|](|g' README.md > $(SITE)/_proc/index.md
	quarto render $(SITE)/_proc --no-execute --quiet
	rm -rf _docs && mv $(SITE)/_proc/_docs _docs
	lychee --offline --include-fragments --no-progress --root-dir "$(abspath _docs)" '_docs/**/*.html'

test: setup
	$(NOTEBOOKS) $(NOT_TUTORIALS)
	$(ONE_THREAD) $(BIN)/pytest -q -n 2 $(PYTEST_ARGS)

test-slow: setup $(TRANSFORMERS_4)/.installed
	$(NOTEBOOKS) nbs/tutorials
	$(ONE_THREAD) $(BIN)/pytest -q -n 2 -m slow

# Linux on x86-64 only.
setup-xla:
	$(MAKE) setup VENV=.venv-xla LOCK=requirements-xla.lock

# The quick tests run here too, since this is also the oldest torch that is supported.
test-xla: setup-xla
	$(MAKE) -j 2 --output-sync xla-devices-1 xla-devices-8
	$(ONE_THREAD) .venv-xla/bin/pytest -q -n 2 -m "not xla and not slow and not download"

xla-devices-%:
	$(ON_XLA) CPU_NUM_DEVICES=$* .venv-xla/bin/pytest -q -m xla

# These two install nothing and need no network, so that a borrowed machine's own Python will do.
DEVICE ?= cuda
HERE := PYTHONPATH="$(CURDIR):$$PYTHONPATH" HF_HUB_OFFLINE=1 $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))

test-cuda:
	$(HERE) -m fasthugs doctor --device $(DEVICE)
	FASTHUGS_TEST_DEVICE=$(DEVICE) $(HERE) -m pytest -q -m "" -o addopts="" tests/devices/test_on_device.py

bench-cuda:
	$(HERE) benchmarks/speed.py --device $(DEVICE) --models bert-base ModernBERT-base $(BENCH_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet nbs tests benchmarks setup.py
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

export: setup
	$(BIN)/ruff format --quiet nbs tests benchmarks
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# Cleans and exports a copy, so that it also sees modules whose notebook is gone.
check-export: setup
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && bin=$$(cd $(BIN) && pwd) \
	&& cp -R nbs pyproject.toml "$$copy" && mkdir "$$copy/fasthugs" \
	&& cp fasthugs/__init__.py fasthugs/py.typed "$$copy/fasthugs" \
	&& (cd "$$copy" && "$$bin/nbdev-clean" && "$$bin/nbdev-export") \
	&& diff -r -x .ipynb_checkpoints nbs "$$copy/nbs" && diff -r -x __pycache__ fasthugs "$$copy/fasthugs" \
	|| { echo "The notebooks are not clean, or the export is not current: run 'make export'."; exit 1; }

wheel: setup
	$(BIN)/python -m build --no-isolation --outdir dist . >/dev/null

lock: setup
	$(COMPILE) --extra s3 --extra cluster --extra ray --universal --output-file requirements.lock
	printf 'torch==2.9.1\ntorch_xla==2.9.0\n' | $(COMPILE) --extra xla --constraints - \
		--python-platform x86_64-manylinux_2_28 --output-file requirements-xla.lock
