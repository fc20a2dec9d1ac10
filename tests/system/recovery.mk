KILLS ?= 200
SEED ?= 0

.PHONY: chaos chaos-restarts chaos-standbys soak

chaos: chaos-restarts chaos-standbys

chaos-restarts: .venv/test
	CHAOS_KILLS=$(KILLS) CHAOS_SEED=$(SEED) $(BIN)/pytest -s tests/system/test_chaos.py

chaos-standbys: .venv/test $(ARBITER_TOOLS)/installed
	CHAOS_KILLS=$(KILLS) CHAOS_SEED=$(SEED) $(BIN)/pytest -s tests/arbiters/test_chaos.py

soak: .venv/test
	$(BIN)/pytest -n 2 -m soak --timeout 1800
