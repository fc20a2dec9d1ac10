.PHONY: api

# Pins the public surface as it is now. See CONTRIBUTING.md.
api: .venv/test
	mkdir -p build
	$(BIN)/python -m tests.api.surface > build/surface.txt
	mv build/surface.txt tests/api/surface.txt
