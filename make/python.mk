# The Python package. Including this file must not choose the default target.
python_saved_goal := $(.DEFAULT_GOAL)

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ringd
VENV ?= $(CACHE)/venv
PYTHON ?= python3

.PHONY: venv python-test python-lint wheel

# Copies stand in for time stamps, which differ in each fresh clone.
venv: ## Install the tests' Python packages in the cache folder, with this checkout as ringd
	@test -x '$(VENV)/bin/uv' || { $(PYTHON) -m venv '$(VENV)' && '$(VENV)/bin/pip' install -q uv; }
	@{ cat client/python/requirements-dev.txt pyproject.toml; echo '$(CURDIR)'; } >'$(VENV)/wanted'
	@cmp -s '$(VENV)/wanted' '$(VENV)/installed' || { \
		'$(VENV)/bin/uv' pip install -q --python '$(VENV)/bin/python' -r client/python/requirements-dev.txt && \
		'$(VENV)/bin/uv' pip install -q --python '$(VENV)/bin/python' --no-build-isolation --editable . && \
		cp '$(VENV)/wanted' '$(VENV)/installed'; }

# uv compiles no bytecode, so Python must keep its own, or each rank would compile torch again.
python-test: venv lib bin/ringd ## Test the Python package; PYTEST_FLAGS narrows it
	PYTHONDONTWRITEBYTECODE= '$(VENV)/bin/python' -m pytest $(PYTEST_FLAGS)

python-lint: venv ## Run ruff on all Python, and mypy on all but tests and examples
	'$(VENV)/bin/ruff' check .
	'$(VENV)/bin/ruff' format --check --quiet .
	'$(VENV)/bin/mypy' --cache-dir '$(CACHE)/mypy'

wheel: venv ## Build the wheel in dist/; GOARCH=arm64 builds the other one
	'$(VENV)/bin/python' -m build --wheel --no-isolation --outdir dist

.DEFAULT_GOAL := $(python_saved_goal)
