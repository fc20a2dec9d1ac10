# The oldest and the newest Python and dependencies that pyproject.toml allows. `TESTS=tests` runs the whole suite.
# Each Python comes from conda-forge where micromamba is on PATH; otherwise uv finds or downloads it.

PYTHON_oldest := 3.11
PYTHON_newest := 3.15
RESOLUTION_oldest := lowest-direct
RESOLUTION_newest := highest
UV := .venv-uv/bin/uv

# Between them, these use every dependency, and each kind of kernel.
TESTS ?= tests/api tests/proto tests/cli/test_commands.py $(addprefix tests/models/test_,inputs.py readers.py) \
	$(addprefix tests/kernels/test_,conformance.py hashing.py selected_rows.py) \
	$(addprefix tests/shard/,net/test_contract.py net/test_security.py storage/test_format_1.py) \
	$(addprefix tests/trainer/,test_aio.py test_autograd.py test_sync.py checkpoint/test_checkpoints.py) \
	tests/kernels/test_cache.py tests/trainer/test_missing_elements.py tests/trainer/test_top_k.py \
	tests/trainer/transport/test_unreachable.py \
	tests/trainer/transport/test_connections.py::test_the_inner_stream_is_used_and_the_public_one_can_stand_in
# These are marked slow, and check what differs between versions of grpcio and Numba.
SLOW_TESTS := tests/trainer/transport/test_grpc_versions.py tests/kernels/test_cache.py

.PHONY: test-oldest test-newest

# The test tools have no lower bounds, so they come second, and leave the rest as it is.
test-oldest test-newest: test-%: $(UV) | .venv-%/bin/python
	$(UV) pip install --python .venv-$* --quiet --upgrade --resolution $(RESOLUTION_$*) --editable '.[ctr]'
	$(UV) pip install --python .venv-$* --quiet --editable '.[test]'
	$(UV) pip freeze --python .venv-$* --quiet | grep -E '^(grpcio|numba|numpy|protobuf)=='
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-$*/numba .venv-$*/bin/pytest -q $(TESTS)
	NUMBA_CACHE_DIR=$(CURDIR)/.venv-$*/numba .venv-$*/bin/pytest -q -m slow $(SLOW_TESTS)

.venv-oldest/bin/python .venv-newest/bin/python: .venv-%/bin/python: | $(UV)
	if command -v micromamba > /dev/null; then \
		micromamba create --yes --quiet --prefix $(CURDIR)/.venv-$* --override-channels --channel conda-forge \
			python=$(PYTHON_$*); \
	else \
		$(UV) venv --python $(PYTHON_$*) .venv-$*; \
	fi

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet uv
