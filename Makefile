PYTHON ?= python3
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.13
TESTS ?= -n 2 --dist worksteal
UV := .tools/bin/uv
RUN := $(UV) run --locked --python $(PYTHON)

.PHONY: demo test test-lowest test-newest lint coverage paper benchmark

demo: $(UV)
	$(RUN) --no-dev evenhand demo

# Each test process has a core, so further threads would only compete.
test: $(UV)
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 POLARS_MAX_THREADS=1 $(RUN) pytest $(TESTS)

# The package's own bounds are resolved first, so that no test tool can raise them.
test-lowest: $(UV)
	$(UV) venv --quiet --clear --python $(OLDEST_PYTHON) build/lowest
	$(UV) pip compile --quiet --python build/lowest --resolution lowest-direct --all-extras \
		pyproject.toml > build/lowest/pins.txt
	$(UV) pip install --quiet --no-compile --python build/lowest --requirement build/lowest/pins.txt \
		--editable . --group test
	build/lowest/bin/pytest $(TESTS)

test-newest: $(UV)
	$(UV) venv --quiet --clear --python $(NEWEST_PYTHON) build/newest
	$(UV) pip install --quiet --no-compile --python build/newest --upgrade \
		--editable ".[stats,dask]" --group test
	build/newest/bin/pytest $(TESTS)

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

coverage: $(UV)
	$(RUN) python -m benchmarks.coverage $(STUDY)

paper: $(UV)
	$(RUN) python -m benchmarks.paper

benchmark: $(UV)
	$(RUN) --group peers python -m benchmarks.speed

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet --disable-pip-version-check "uv>=0.8"
