PYTHON ?= python3
BIN := .venv/bin
# The oldest generator we support, since stubs need a runtime at least as new as their generator.
GENERATOR := grpcio-tools==1.76.0 mypy-protobuf==3.6.0
protoc = PATH=.venv-stubs/bin:$$PATH python -m grpc_tools.protoc -Ifedmix_common/wire=proto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) --mypy_grpc_out=quiet:$(1) \
	proto/fedmix.proto

.PHONY: run test lint docs bench stubs check-stubs

run: .venv/.installed
	$(BIN)/fedmix run $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python scripts/configuration_page.py > docs/configuration.md

bench: .venv-flower/.installed
	$(BIN)/python benchmarks/compare.py --flower .venv-flower/bin/python $(ARGS)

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

# Flower pins its own libraries, and borrows our torch so that both sides compute alike.
.venv-flower/.installed: .venv/.installed
	$(PYTHON) -m venv .venv-flower
	.venv-flower/bin/pip install --quiet 'flwr[simulation]==1.42.0'
	echo $(CURDIR)/.venv/lib/python*/site-packages > $$(echo .venv-flower/lib/python*/site-packages)/torch.pth
	touch $@
