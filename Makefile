PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
FRAMEWORKS := .venv-frameworks
ADD := $(FRAMEWORKS)/bin/python -m pip install --quiet --no-deps --no-compile --requirement
PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: install demo test test-frameworks lint gpu-check

install: $(INSTALLED)

$(INSTALLED): setup.py requirements/runtime.txt requirements/dev.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --requirement requirements/dev.txt --editable .
	touch $@

# Two ranks, or one on a machine with a single GPU. Pass options as ARGS="--data book.txt".
demo: $(INSTALLED)
	$(BIN)/zerocore --num_gpus $$($(BIN)/python examples/gpt/ranks.py) examples/gpt/train.py \
		--deepspeed_config examples/gpt/config.json $(ARGS)

# Two workers; tests/conftest.py says what each gets. ARGS="-n 0" runs without them, as for --pdb.
test: $(INSTALLED)
	$(BIN)/pytest -m "not frameworks" -n 2 --dist loadgroup $(ARGS)

# LLaMA-Factory and ms-swift need an older transformers. All else, torch included, is borrowed from
# $(VENV), less the optional packages that the older libraries would import and not fit.
# LLaMA-Factory imports torchaudio without using it for text, and no build of that fits every torch.
$(FRAMEWORKS)/.installed: requirements/frameworks.txt requirements/ms-swift.txt $(INSTALLED)
	$(BIN)/python -m venv --clear --without-pip $(FRAMEWORKS)
	mkdir $(FRAMEWORKS)/borrowed
	ln -s "$$($(BIN)/python $(PACKAGES))"/* $(FRAMEWORKS)/borrowed
	cd $(FRAMEWORKS)/borrowed && rm -f bitsandbytes* kernels* torchao* wandb* && touch torchaudio.py
	echo "$(abspath $(FRAMEWORKS))/borrowed" > "$$($(FRAMEWORKS)/bin/python $(PACKAGES))/borrowed.pth"
	$(ADD) requirements/frameworks.txt
	$(ADD) requirements/ms-swift.txt --target $(FRAMEWORKS)/ms-swift
	sed '1s|.*|#!$(abspath $(FRAMEWORKS))/bin/python|' $(BIN)/torchrun > $(FRAMEWORKS)/bin/torchrun
	chmod +x $(FRAMEWORKS)/bin/torchrun
	touch $@

# Bytecode is made on import, since little of those packages is used. So it must be kept.
test-frameworks: $(FRAMEWORKS)/.installed
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -m frameworks $(ARGS)

lint: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" pre-commit run --all-files --show-diff-on-failure

# Needs no network and no install, only the dependencies.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check.run $(ARGS)
