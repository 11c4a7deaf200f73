# make reproduce [DATA=folder] [PRESET=quick|paper] [TEXT=file] [OUT=folder] [ARGS="more flags"]
# make sweeps DATA=folder, make test, make lint, make bench [ARGS="names, as in docs/speed.md"]
# Any target takes PYTHON= and PIP_ARGS= for building .venv.
# The newest Python for which every pinned library has a build. h5py has none for 3.15.
VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
BIN := .venv/bin

# Paths reach the shell as variables, never as code.
override DATA := $(value DATA)
override TEXT := $(value TEXT)
override OUT := $(value OUT)
export DATA TEXT OUT PRESET
flag = $(if $($(2)),--$(1)="$$$(2)")
FLAGS = $(call flag,preset,PRESET) $(call flag,out,OUT) $(ARGS)

.PHONY: reproduce sweeps test lint bench

reproduce: .venv/run
	$(BIN)/silentread reproduce $(call flag,data,DATA) $(call flag,text,TEXT) $(FLAGS)

sweeps: .venv/run
	$(if $(DATA),,$(error name a data folder: make sweeps DATA=folder))
	@status=0; for n in 1 2 3; do $(BIN)/silentread sweep $(FLAGS) -- $$n "$$DATA" || status=1; done; \
	test -n "$(filter --dry-run --prepare,$(ARGS))" || $(BIN)/silentread report -- "$${OUT:-results}"; \
	exit $$status

test: .venv/dev
	$(BIN)/python -m pytest -q $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev
	$(BIN)/python -m study.bench $(ARGS)

$(BIN)/python:
	@$(PYTHON) --version 2>&1 | grep -qF 'Python $(VERSION).' || { \
	echo '$(PYTHON) is not Python $(VERSION); install that, or name it: make PYTHON=path' >&2; exit 1; }
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

.venv/run: EXTRAS = plot,formats
.venv/dev: EXTRAS = plot,formats,dev
.venv/run .venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt $(PIP_ARGS) -e ".[$(EXTRAS)]"
	touch $@
