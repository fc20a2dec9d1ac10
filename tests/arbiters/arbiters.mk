# The arbiters, on a real etcd and a real Kubernetes API server, in a network of loopback alone.

ARBITER_TOOLS := $(CURDIR)/.venv-arbiters

.PHONY: test-arbiters
test-arbiters: .venv/test $(ARBITER_TOOLS)/installed
	$(ISOLATED) $(BIN)/pytest -q tests/arbiters

$(ARBITER_TOOLS)/installed:
	@command -v micromamba > /dev/null || { echo "make test-arbiters needs micromamba"; exit 1; }
	micromamba create --yes --quiet --prefix $(ARBITER_TOOLS) --override-channels -c conda-forge \
		etcd kubernetes-client kubernetes-server kustomize
	touch $@
