# Containers, Ray and Kubernetes. `make test` leaves these out; CONTRIBUTING.md says what each needs.

DEPLOY_VENV := .venv-deploy
# Installs skip byte-compiling, so the many processes of these tests must be free to keep what they compile.
DEPLOY_PYTEST := env PYTHONDONTWRITEBYTECODE= $(DEPLOY_VENV)/bin/pytest -v --timeout 900 --durations 0 --durations-min 5
KUSTOMIZE ?= $(or $(shell command -v kustomize),$(CURDIR)/.venv-kustomize/bin/kustomize)
ETCD ?= $(CURDIR)/.venv-etcd/bin/etcd

.PHONY: test-compose test-ray test-k8s

test-compose: $(DEPLOY_VENV)/installed $(ETCD)
	@docker info > /dev/null || { echo "make test-compose needs a running Docker Engine"; exit 1; }
	ETCD=$(ETCD) $(DEPLOY_PYTEST) tests/deploy/test_compose.py tests/deploy/test_compose_standbys.py

# Ray looks beyond the machine as it starts, so it gets a network of loopback alone. With process ids
# of their own, its many processes all end when the tests do.
ISOLATED = unshare $(if $(filter 0,$(shell id -u)),,--map-root-user) --net --pid --mount-proc --kill-child \
	sh -c 'ip link set lo up && "$$@"; exit $$?' sh

# Each file needs a process that has not imported Ray yet.
test-ray: $(DEPLOY_VENV)/ray release-sources
	$(ISOLATED) $(DEPLOY_PYTEST) tests/deploy/test_ray.py
	$(ISOLATED) $(DEPLOY_PYTEST) tests/releases/test_ray.py

test-k8s: $(DEPLOY_VENV)/installed $(KUSTOMIZE)
	KUSTOMIZE=$(KUSTOMIZE) $(DEPLOY_PYTEST) tests/deploy/test_kubernetes.py

$(DEPLOY_VENV)/installed: pyproject.toml tests/deploy/deploy.mk
	$(PYTHON) -m venv $(DEPLOY_VENV)
	$(DEPLOY_VENV)/bin/python -m pip install --quiet --no-compile --editable . \
		kubernetes-validate psutil pytest pytest-asyncio pytest-timeout
	touch $@

$(DEPLOY_VENV)/ray: $(DEPLOY_VENV)/installed
	$(DEPLOY_VENV)/bin/python -m pip install --quiet --no-compile --editable '.[ray]' 'ray[train]'
	touch $@

$(CURDIR)/.venv-kustomize/bin/kustomize:
	@command -v micromamba > /dev/null || { echo "make test-k8s needs kustomize, or micromamba to install it"; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-kustomize --override-channels -c conda-forge kustomize

$(CURDIR)/.venv-etcd/bin/etcd:
	@command -v micromamba > /dev/null || { echo "make test-compose needs ETCD=PROGRAM, or micromamba to install etcd"; exit 1; }
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv-etcd --override-channels -c conda-forge etcd
