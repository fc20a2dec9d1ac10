# The PyTorch adapter, in an environment of its own. PyPI's torch brings several GB of CUDA libraries, so
# conda-forge's CPU build is used where micromamba is on PATH.

TORCH_VENV := .venv-torch

$(TORCH_VENV)/bin/python:
	if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/$(TORCH_VENV) --override-channels --channel conda-forge \
			python=3.12 pip pytorch-cpu=2.13; \
	else \
		$(PYTHON) -m venv $(TORCH_VENV); \
	fi

# TorchRec asks for the CUDA build of FBGEMM, so its dependencies are listed by hand.
$(TORCH_VENV)/installed: pyproject.toml tests/torch/libraries/requirements.txt | $(TORCH_VENV)/bin/python
	$(TORCH_VENV)/bin/python -m pip install --quiet --no-compile --editable '.[torch,test,lint]' \
		--requirement tests/torch/libraries/requirements.txt
	$(TORCH_VENV)/bin/python -m pip install --quiet --no-compile --no-deps torchrec==1.8.0
	touch $@

.PHONY: test-torch lint-torch

# The usual addopts leave these tests out.
test-torch: $(TORCH_VENV)/installed release-sources
	$(TORCH_VENV)/bin/python -m pytest -q -o addopts=--strict-markers tests/torch tests/releases/test_torch.py

lint-torch: $(TORCH_VENV)/installed
	$(TORCH_VENV)/bin/mypy --config-file tests/torch/mypy.ini --cache-dir $(TORCH_VENV)/mypy-cache \
		-m pserver.torch -m pserver.lightning -m pserver.transformers -p pserver_trainer.torch
