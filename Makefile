PYTHON ?= python3
BIN := .venv/bin
# The oldest generator we support, since stubs need a runtime at least as new as their generator.
GENERATOR := grpcio-tools==1.76.0 mypy-protobuf==3.6.0
protoc = PATH=.venv-stubs/bin:$$PATH python -m grpc_tools.protoc -Ifedmix_common/wire=proto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1) \
	proto/fedmix.proto

.PHONY: run test lint stubs check-stubs

run: .venv/.installed
	$(BIN)/fedmix run $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: .venv-stubs/.installed
	$(call protoc,common)

check-stubs: .venv-stubs/.installed
	set -e; fresh=$$(mktemp -d); trap 'rm -r $$fresh' EXIT; $(call protoc,$$fresh); \
	for stub in $$fresh/fedmix_common/wire/*; do \
		diff -u common/fedmix_common/wire/$${stub##*/} $$stub; \
	done

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --editable '.[dev]'
	touch $@

.venv-stubs/.installed: Makefile
	$(PYTHON) -m venv .venv-stubs
	.venv-stubs/bin/pip install --quiet $(GENERATOR)
	touch $@
