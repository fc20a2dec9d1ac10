# The PyTorch adapter, in an environment of its own. PyPI's torch brings several GB of CUDA libraries, so
# conda-forge's CPU build is used where micromamba is on PATH.

TORCH_VENV := .venv-torch

$(TORCH_VENV)/bin/python:
	if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/$(TORCH_VENV) --override-channels --channel conda-forge \
			python=3.12 pip pytorch-cpu; \
	else \
		$(PYTHON) -m venv $(TORCH_VENV); \
	fi

$(TORCH_VENV)/installed: pyproject.toml | $(TORCH_VENV)/bin/python
	$(TORCH_VENV)/bin/python -m pip install --quiet --no-compile --editable '.[torch,test,lint]'
	touch $@

.PHONY: test-torch lint-torch

# The usual addopts leave these tests out.
test-torch: $(TORCH_VENV)/installed release-sources
	$(TORCH_VENV)/bin/python -m pytest -q -o addopts=--strict-markers tests/torch tests/releases/test_torch.py

lint-torch: $(TORCH_VENV)/installed
	$(TORCH_VENV)/bin/mypy --config-file tests/torch/mypy.ini --cache-dir $(TORCH_VENV)/mypy-cache \
		-m pserver.torch -p pserver_trainer.torch
