# Each target sets up what it needs. They take Python 3.11 or later, make and a linker.
#
#   make demo [PHOTOS=folder]   send photos through a pool, and draw what each layer did
#   make test                   the lint, and the tests that need only pip
#   make test-full              the other tests: slow, or in need of PyTorch or of the system packages that .ci/run installs
#   make lint                   style, types and the import contract

PYTHON ?= python3
JOBS ?= 2

TOOLS := .venv-test/bin
# A file's tests stay in one process, where they share a pool and its compiled programs. tests/conftest.py orders the files.
PYTEST := $(TOOLS)/python -m pytest -n $(JOBS) --dist loadfile --no-loadscope-reorder

# pip would take a minute to compile every module. Python compiles the few that are imported, and must keep them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full lint

# The shell reads PHOTOS from the environment, so that a name with spaces or quotes arrives whole.
demo: .venv-demo/installed
	.venv-demo/bin/python examples/demo.py $${PHOTOS:+"$$PHOTOS"}

test: lint
	$(PYTEST) -m "not full" $(PYTEST_ARGS)

test-full: .venv-test/exports-installed
	$(PYTEST) -m full $(PYTEST_ARGS)

lint: .venv-test/installed
	$(TOOLS)/ruff check .
	$(TOOLS)/ruff format --check .
	$(TOOLS)/mypy
	$(TOOLS)/lint-imports

# .venv-NAME holds the extra NAME. The stamp comes last, so that an interrupted set-up starts again.
.venv-demo/installed .venv-test/installed: .venv-%/installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("clserve needs Python 3.11 or later. Name one: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	@touch $@

.venv-test/exports-installed: .venv-test/installed
	$(TOOLS)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[test,test-exports]"
	@touch $@
