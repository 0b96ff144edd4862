PYTHON ?= python3
PORT ?= 3000
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/shardline
DEMO_SOURCE := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_BITS := 6
DEMO_MODEL := $(CACHE)/SmolLM2-135M-Instruct-exl2-$(DEMO_BITS)
AGENT_SOURCE := HuggingFaceTB/SmolLM2-1.7B-Instruct
AGENT_MODEL := $(CACHE)/SmolLM2-1.7B-Instruct-exl2-8
IMAGE_TARGET ?= cpu
DEPLOY_TOOLS := $(CACHE)/deploy-tools
RELEASE_TESTS := integration-tests/release

BIN := .venv/bin
# With SKIP_INSTALL=1 the GPU targets build and fetch nothing, and PYTHON_BIN may be any interpreter
# that has Shardline.
PYTHON_BIN ?= $(BIN)/python
INSTALL := $(if $(filter 1,$(SKIP_INSTALL)),,install)
NATIVE_SOURCES := $(shell find common launcher router server/kernels benchmarks/client proto \
	-type f -not -path '*/tests/*') Cargo.toml Cargo.lock \
	server/text_generation_server/utils/flags.json

.PHONY: install run test check-cuda lint lint-python lint-rust format bench bench-cuda soak lock \
	gpu-kit dist check-installs image check-image check-deploy check-templates check-agents \
	check-vocabularies check-readers architectures

# Named after Cargo's profile, so that an unoptimized build is never taken for the real one.
INSTALLED := .venv/.installed-$(or $(SETUPTOOLS_RUST_CARGO_PROFILE),release)

install: $(INSTALLED)

.venv/.dependencies: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "Python 3.11 or later is needed; name it with PYTHON=..."; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-deps --requirement requirements.txt
	@touch $@

$(INSTALLED): .venv/.dependencies pyproject.toml setup.py $(NATIVE_SOURCES)
	@command -v cargo >/dev/null || { echo "Rust is needed; see https://rustup.rs"; exit 1; }
	@echo "Building the launcher, the router and the kernels; the first time takes about 10 minutes on two cores"
	@rm -f .venv/.installed-*
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	@touch $@

run: install
	@test -d "$(DEMO_MODEL)" || { mkdir -p "$(CACHE)" && $(BIN)/text-generation-server quantize \
		$(DEMO_SOURCE) "$(DEMO_MODEL)" --format exl2 --bits $(DEMO_BITS) --rtn; }
	@printf '\nOnce the log says Connected, try:\n\n%s\n\n' \
		"curl -N 127.0.0.1:$(PORT)/generate_stream -H 'Content-Type: application/json' -d '{\"inputs\": \"The three primary colors are\", \"parameters\": {\"max_new_tokens\": 40}}'"
	@exec $(BIN)/text-generation-launcher --model-id "$(DEMO_MODEL)" --quantize exl2 \
		--api-dialect openai --hostname 127.0.0.1 --port $(PORT)

test: install
	cargo test --locked --workspace
	@# Threads that wait for each other waste the cores that the other worker needs.
	THREADS=1 OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile \
		-m "not cuda$(if $(EXHAUSTIVE),, and not exhaustive)"
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile server/tests/cuda \
		$(if $(EXHAUSTIVE),,-m "not exhaustive")

# On the GPU if there is one, and otherwise in Triton's interpreter.
check-cuda: $(INSTALL)
	$(PYTHON_BIN) -m pytest server/tests/cuda
	$(PYTHON_BIN) -m pytest integration-tests -m cuda

# Real chat templates, each behind the router with a scripted model.
check-templates: $(INSTALL)
	PYTHONPATH="integration-tests:$$PYTHONPATH" $(PYTHON_BIN) -m corpus $(ARGS)

# llama.cpp's vocabularies, each against its test texts.
check-vocabularies: $(INSTALL)
	$(PYTHON_BIN) -m pytest $(RELEASE_TESTS)/test_gguf_vocabularies.py $(ARGS)

# What `quantize` writes, through the loaders of vLLM, transformers, GPTQModel and exllamav2.
check-readers: $(INSTALL)
	READERS_DIR="$(CACHE)/readers" $(PYTHON_BIN) -m pytest $(RELEASE_TESTS)/test_readers.py $(ARGS)

# A tiny model of each of transformers' types, from which docs/architectures.md is written.
architectures: $(INSTALL)
	PYTHONPATH="server/tests:$$PYTHONPATH" $(PYTHON_BIN) -m architecture_sweep $(ARGS)

# The examples of docs/connect.md, with a real model.
check-agents: $(INSTALL)
	@test -d "$(AGENT_MODEL)" || { mkdir -p "$(CACHE)" && $(BIN)/text-generation-server quantize \
		$(AGENT_SOURCE) "$(AGENT_MODEL)" --format exl2 --bits 8 --rtn; }
	AGENT_MODEL="$(AGENT_MODEL)" $(PYTHON_BIN) -m pytest $(RELEASE_TESTS)/test_agents.py $(ARGS)

lint: lint-python lint-rust

lint-python: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

lint-rust: install
	cargo fmt --all --check
	PYO3_PYTHON="$(CURDIR)/$(BIN)/python" \
		cargo clippy --locked --workspace --all-targets --all-features -- -D warnings

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	cargo fmt --all

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

bench-cuda: $(INSTALL)
	$(PYTHON_BIN) -m benchmarks.cuda $(ARGS)

# For a GPU machine without a network or Rust.
gpu-kit: $(INSTALL)
	$(PYTHON_BIN) -m benchmarks.gpu_kit.pack $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

# The wheel is built from the source distribution, which proves that complete. RUSTFLAGS could tie
# it to this processor.
dist: .venv/.dependencies
	rm -rf dist
	RUSTFLAGS= CARGO_TARGET_DIR="$(abspath $(or $(CARGO_TARGET_DIR),target))" \
		$(BIN)/python -m build --no-isolation

# pip builds the last commit, so its output is kept apart from the working tree's.
check-installs: dist
	CARGO_TARGET_DIR="$(CACHE)/target-git" $(BIN)/pytest $(RELEASE_TESTS)/test_installs.py $(ARGS)

image:
	deploy/build-image $(IMAGE_TARGET) $(BUILD_ARGS)

check-image: image .venv/.dependencies
	IMAGE=shardline:$(IMAGE_TARGET) $(BIN)/pytest $(RELEASE_TESTS)/test_image.py $(ARGS)

$(DEPLOY_TOOLS):
	micromamba create --yes --quiet --prefix "$@" --channel conda-forge \
		actionlint docker-compose etcd kubernetes-client kubernetes-server prometheus shellcheck

check-deploy: install $(DEPLOY_TOOLS)
	PATH="$(DEPLOY_TOOLS)/bin:$$PATH" $(BIN)/pytest $(RELEASE_TESTS)/test_validators.py $(ARGS)

# Pins what pyproject.toml asks for, keeping the present pins where it can.
lock: .venv/.dependencies
	$(BIN)/uv pip compile pyproject.toml --group dev --group bench --universal \
		--python-version 3.11 --no-header --no-annotate --quiet --output-file requirements.txt
