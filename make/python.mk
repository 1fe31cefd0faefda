# The Python package. Including this file must not choose the default target.
python_saved_goal := $(.DEFAULT_GOAL)

CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ringd
VENV ?= $(CACHE)/venv
PYTHON ?= python3

# The newest torch runs all tests, and older ones a short set.
OLDEST_TORCH := 2.6
MIDDLE_TORCH := 2.11 2.13 2.14
SHORT_SET := $(addprefix client/python/tests/test_,collectives.py torch_features.py training.py) client/python/tests/test_stalls.py::test_a_mesh_blames_only_the_rank_that_hangs
# The releases before 2.14 make groups in another way, so one of them runs all tests of watching.
test-torch-2.11: SHORT_SET += client/python/tests/test_watch.py
UV_INSTALL = '$(VENV)/bin/uv' pip install -q --python

.PHONY: venv jax-venv python-test long-python-test soak difference oldest-torch-test middle-torch-test python-lint wheel

# Copies stand in for time stamps, which differ in each fresh clone. The date brings in each day's new releases.
venv: ## Install the newest of the tests' Python packages in the cache folder, with this checkout as ringd
	@test -x '$(VENV)/bin/uv' || { $(PYTHON) -m venv '$(VENV)' && '$(VENV)/bin/pip' install -q uv; }
	@{ cat client/python/requirements-dev.txt pyproject.toml; echo '$(CURDIR)'; date +%F; } >'$(VENV)/wanted'
	@cmp -s '$(VENV)/wanted' '$(VENV)/installed' || { \
		$(UV_INSTALL) '$(VENV)/bin/python' --upgrade -r client/python/requirements-dev.txt && \
		$(UV_INSTALL) '$(VENV)/bin/python' --no-build-isolation --editable . && \
		cp '$(VENV)/wanted' '$(VENV)/installed'; }

jax-venv: venv ## Install the newest JAX and mpi4py in the cache folder, on a Python from conda-forge
	@scripts/fetch-tool python
	@'$(VENV)/bin/uv' venv -q --allow-existing --python '$(CACHE)/python/bin/python' '$(CACHE)/jax'
	@$(UV_INSTALL) '$(CACHE)/jax/bin/python' --upgrade -r client/python/requirements-jax.txt

venv-torch-%: venv
	@'$(VENV)/bin/uv' venv -q --allow-existing --python '$(VENV)/bin/python' '$(CACHE)/torch-$*'
	@$(UV_INSTALL) '$(CACHE)/torch-$*/bin/python' 'torch==$*.*' pytest pytest-timeout --editable .

# uv compiles no bytecode, so Python must keep its own, or each rank would compile torch again.
python-test: venv lib bin/ringd ## Test the Python package on the newest torch; PYTEST_FLAGS narrows it
	PYTHONDONTWRITEBYTECODE= '$(VENV)/bin/python' -m pytest -n 2 --dist loadfile --no-loadscope-reorder $(PYTEST_FLAGS)

long-python-test: venv lib bin/ringd ## Run the further frameworks, launchers and strikes that python-test leaves out
	PYTHONDONTWRITEBYTECODE= '$(VENV)/bin/python' -m pytest -m long $(PYTEST_FLAGS)

STRIKES ?= 100

soak: venv lib bin/ringd ## Strike stock jobs that save often at STRIKES=100 random moments, from SEED on: about an hour
	SOAK_STRIKES=$(STRIKES) SOAK_SEED=$(SEED) PYTHONDONTWRITEBYTECODE= '$(VENV)/bin/python' -m pytest -s -m soak $(PYTEST_FLAGS)

PROGRAMS ?= 3000
SEED ?= 1
DIFFERENCE_TESTS := $(addprefix client/python/tests/,difference test_frameworks.py test_torch_suite.py)

difference: venv lib bin/ringd ## Run all stock jobs, and PROGRAMS generated ones from SEED on, plain, replaced and watched
	DIFFERENCE_PROGRAMS=$(PROGRAMS) DIFFERENCE_SEED=$(SEED) PYTHONDONTWRITEBYTECODE= \
		'$(VENV)/bin/python' -m pytest -m '' $(DIFFERENCE_TESTS) $(PYTEST_FLAGS)

oldest-torch-test: test-torch-$(OLDEST_TORCH) ## Run a short set of those tests on the oldest torch that is supported

middle-torch-test: $(MIDDLE_TORCH:%=test-torch-%) ## Run that set on the releases between the oldest and the newest

test-torch-%: venv-torch-% lib bin/ringd
	PYTHONDONTWRITEBYTECODE= '$(CACHE)/torch-$*/bin/python' -m pytest $(SHORT_SET) $(PYTEST_FLAGS)

python-lint: venv ## Run ruff on all Python, and mypy on all but tests and examples
	'$(VENV)/bin/ruff' check .
	'$(VENV)/bin/ruff' format --check --quiet .
	'$(VENV)/bin/mypy' --cache-dir '$(CACHE)/mypy'

wheel: venv ## Build the wheel in dist/; GOARCH=arm64 builds the other one
	'$(VENV)/bin/python' -m build --wheel --no-isolation --outdir dist

.DEFAULT_GOAL := $(python_saved_goal)
