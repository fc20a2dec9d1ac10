# Today's code against each release in releases.txt. Release N is unpacked from git history into
# .venv-release-N/source, and installed in .venv-release-N.

RELEASE_LIST := tests/releases/releases.txt
RELEASE_VENVS := $(addprefix .venv-release-,$(shell awk '/^[0-9]/ { print $$1 }' $(RELEASE_LIST)))
RELEASE_COMMIT = $(shell awk '$$1 == "$*" { print $$2 }' $(RELEASE_LIST))
# Without this, the first processes of the tests would all compile the same kernels at once.
COMPILE_KERNELS := -I -c 'import pserver; pserver.LocalCluster(1).close()'

.PHONY: test-releases release-sources

# `make test-torch` and `make test-ray` run the two files that are left out here.
test-releases: .venv/test $(RELEASE_VENVS:=/installed)
	$(BIN)/python $(COMPILE_KERNELS)
	$(BIN)/pytest -n 2 --dist worksteal tests/releases \
		--ignore=tests/releases/test_torch.py --ignore=tests/releases/test_ray.py

release-sources: $(RELEASE_VENVS:=/unpacked)

$(RELEASE_VENVS:=/unpacked): .venv-release-%/unpacked: $(RELEASE_LIST)
	@git cat-file -e $(RELEASE_COMMIT) 2> /dev/null || { \
		echo "release $* is commit $(RELEASE_COMMIT), which this checkout lacks;" \
			"use a full git clone, or in a shallow one run: git fetch --unshallow"; exit 1; }
	rm -rf $(@D)
	mkdir -p $(@D)/source
	git archive --output $(@D)/source.tar $(RELEASE_COMMIT)
	tar --extract --file $(@D)/source.tar --directory $(@D)/source
	touch $@

# A release gets today's versions of its dependencies, so that only pserver can make the bits differ.
$(RELEASE_VENVS:=/installed): %/installed: %/unpacked .venv/test
	$(BIN)/python -m venv --without-pip $*
	$(BIN)/pip freeze --exclude pserver > $*/constraints.txt
	$(BIN)/pip --python $*/bin/python install --quiet --no-compile --constraint $*/constraints.txt "./$*/source[ctr]"
	$*/bin/python $(COMPILE_KERNELS)
	touch $@
