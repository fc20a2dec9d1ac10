KILLS ?= 200
SEED ?= 0

.PHONY: chaos

chaos: .venv/test
	CHAOS_KILLS=$(KILLS) CHAOS_SEED=$(SEED) $(BIN)/pytest -s tests/recovery/test_chaos.py
