BIN := .venv/bin
PEERS := .venv-benchmark/bin
DEPENDENCIES := pyproject.toml requirements.lock .python-version

.PHONY: demo test docs benchmark lock

demo: .venv/.product
	$(BIN)/resolvent demo

test: .venv/.tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(MAKE) docs
	OPENBLAS_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/pytest -q -n 2

docs: .venv/.docs
	$(BIN)/mkdocs build --strict

# SUITE names what to run, for example: make benchmark SUITE="denoise --sizes 512"
benchmark: .venv-benchmark/.peers
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(PEERS)/python -m benchmarks $(SUITE)

# Upgrades every library. Unlike uv.lock, this format holds no URLs, so it works with any package index.
lock:
	scripts/uv.sh pip compile --quiet --upgrade --universal --all-extras --only-binary :all: --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.lock pyproject.toml

.venv/.product: $(DEPENDENCIES)
	scripts/install.sh .venv -e .
	touch $@

.venv/.docs: $(DEPENDENCIES)
	scripts/install.sh .venv -e '.[docs]'
	touch $@ .venv/.product

.venv/.tests: $(DEPENDENCIES)
	scripts/install.sh .venv -e '.[test]'
	touch $@ .venv/.product .venv/.docs

.venv-benchmark/.peers: $(DEPENDENCIES) benchmarks/requirements.txt benchmarks/overrides.txt
	scripts/install.sh .venv-benchmark -e '.[dask,nufft]' -r benchmarks/requirements.txt --overrides benchmarks/overrides.txt
	touch $@
