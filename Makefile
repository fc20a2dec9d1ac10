# Every target does its own set-up. It needs Python 3.11 or later, with venv.
PYTHON ?= python3
BIN := .venv/bin
STUBS := pserver_proto/shard_pb2.py pserver_proto/shard_pb2.pyi pserver_proto/shard_pb2_grpc.py
PROTOC = .venv-proto/bin/python -m grpc_tools.protoc -Iproto --python_out=$1 --pyi_out=$1 --grpc_python_out=$1 \
	proto/pserver_proto/shard.proto

# Installs skip byte-compiling, so the many processes of the tests must be free to keep what they compile.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: demo test test-slow bench lint docs proto check-proto

demo: .venv/base
	$(BIN)/pserver demo

test: .venv/test
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: .venv/test
	$(BIN)/pytest -n 2 --dist worksteal -m slow --timeout 1800

bench: .venv/bench
	$(BIN)/python benchmarks/compare.py --chart docs/speed.png $(BENCH)

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

# A warning is an error, and a broken link or anchor is a warning. Only a fresh build checks every page.
docs: .venv-docs/ready
	rm -rf build/site
	.venv-docs/bin/sphinx-build --quiet --fail-on-warning --nitpicky --fresh-env --conf-dir docs \
		--doctree-dir build/doctrees . build/site
	@echo "open build/site/index.html"

proto: .venv-proto/ready
	$(call PROTOC,proto)

check-proto: .venv-proto/ready
	mkdir -p build/proto
	$(call PROTOC,build/proto)
	for stub in $(STUBS); do cmp proto/$$stub build/proto/$$stub || { echo "run: make proto"; exit 1; }; done

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable .
	touch $@

.venv/test: .venv/base
	$(BIN)/pip install --quiet --no-compile --editable '.[test]'
	touch $@

.venv/bench: .venv/base
	$(BIN)/pip install --quiet --no-compile matplotlib psutil
	touch $@

.venv/lint: .venv/test
	$(BIN)/pip install --quiet --no-compile --editable '.[lint]'
	touch $@

.venv-docs/ready:
	$(PYTHON) -m venv .venv-docs
	.venv-docs/bin/pip install --quiet --no-compile 'sphinx>=8.1' myst-parser furo
	touch $@

# Stubs from this version load on protobuf 4.21 and every later one; newer tools shut out older runtimes.
.venv-proto/ready:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet --no-compile grpcio-tools==1.62.3 setuptools
	touch $@

include $(wildcard tests/*/*.mk)

# What the optional suites would otherwise install when they first run. With these in place, a parallel make starts
# the suites in the order in which they are named.
.PHONY: environments
environments: $(addsuffix /installed,$(TORCH_VENV) $(DEPLOY_VENV) $(S3_VENV) $(CUDA_VENV) $(RELEASE_VENVS) $(ARBITER_TOOLS)) \
	$(DEPLOY_VENV)/ray $(ETCD) $(KUSTOMIZE) $(WEED) .venv-oldest/bin/python .venv-newest/bin/python
