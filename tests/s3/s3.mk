# Checkpoints on a real S3 server. It and its clients get a network of loopback alone, so neither can reach further.

S3_VENV := .venv-s3
WEED ?= $(CURDIR)/.venv-seaweedfs/bin/weed

.PHONY: test-s3
test-s3: $(S3_VENV)/installed $(WEED)
	WEED=$(WEED) $(ISOLATED) $(S3_VENV)/bin/pytest -q tests/s3/test_s3.py tests/s3/test_checkpoint_root.py

$(S3_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(S3_VENV)
	$(S3_VENV)/bin/python -m pip install --quiet --no-compile --editable '.[s3]' pytest pytest-asyncio pytest-timeout
	touch $@

$(CURDIR)/.venv-seaweedfs/bin/weed:
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-seaweedfs --override-channels -c conda-forge seaweedfs
