PYTHON ?= python$(shell cat .python-version)
BIN = .venv/bin

.PHONY: demo docs test gpu

demo: .venv/installed
	$(BIN)/srcli upscale docs/sample/sentinel2 --stack --resolution 2.5 --output demo/town.tif --overwrite
	@$(BIN)/python docs/demo.py docs/sample/sentinel2 demo/town.tif demo/before-after.png

# A broken link or anchor fails the build. The site starts at build/docs/index.html.
docs: .venv/installed
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

test: .venv/installed docs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4

# Without a GPU, `make gpu GPU_OPTIONS=--small` rehearses it.
gpu: .venv/installed
	$(BIN)/python benchmarks/speed.py --minutes 9.5 $(GPU_OPTIONS) tests network train command

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
