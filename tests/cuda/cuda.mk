# The GPU path, tested without a GPU. Needs a C++17 compiler. See CONTRIBUTING.md.

CUDA_VENV := .venv-cuda

$(CUDA_VENV)/installed: pyproject.toml tests/cuda/cuda.mk
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install --quiet --no-compile --editable '.[cuda12,test]' 'cuda-toolkit[cudart,nvrtc]==12.*'
	touch $@

# The first run has the real CuPy, and the second its stand-in.
.PHONY: test-cuda
test-cuda: $(CUDA_VENV)/installed
	$(CUDA_VENV)/bin/pytest -q tests/cuda/test_compile.py
	PYTHONPATH=$(CURDIR)/tests/cuda/host PSERVER_TEST_DEVICE=cuda $(CUDA_VENV)/bin/pytest -q -n 2 \
		tests/kernels/test_conformance.py tests/kernels/test_halves.py \
		$(filter-out %/test_compile.py,$(wildcard tests/cuda/test_*.py))
