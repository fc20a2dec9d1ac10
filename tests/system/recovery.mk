KILLS ?= 200
SEED ?= 0

.PHONY: chaos soak

chaos: .venv/test
	CHAOS_KILLS=$(KILLS) CHAOS_SEED=$(SEED) $(BIN)/pytest -s tests/system/test_chaos.py

soak: .venv/test
	$(BIN)/pytest -n 2 -m soak --timeout 1800
