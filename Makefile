# Every target sets up its own virtual environment, and needs only python3 (3.11 or later).
#   EXTRAS=cuda or EXTRAS=tpu  installs jax for that accelerator
#   PYTHON, VENV, PINS         choose the interpreter, the environment's folder and versions
#   TESTS                      replaces the selection that pytest gets
#   COMPILERS=gpu or =tpu      has test-all install and require only that compiler
#   JAX                        is the version that test-all installs

PYTHON ?= python3
EXTRAS ?=
PINS ?=
VENV ?= .venv$(EXTRAS:%=-%)
TESTS ?= -m "not slow and not exhaustive"
COMPILERS ?= tpu gpu
JAX ?= 0.11.2
# One process at a time can hold a TPU.
JOBS ?= $(if $(filter tpu,$(EXTRAS)),0,2)

comma := ,
INSTALL = --editable ".[models,test$(EXTRAS:%=$(comma)%)]" $(PINS)
# The TPU and GPU compilers, which need no chip. Keep them out of an environment that runs models:
# on a machine without a TPU, libtpu looks for a cloud metadata server unless told not to.
PINS_tpu = "jax[tpu]==$(JAX)"
PINS_gpu = jax==$(JAX) jax-cuda13-plugin==$(JAX) jax-cuda13-pjrt==$(JAX) \
	nvidia-cuda-nvcc nvidia-nvvm nvidia-cuda-runtime nvidia-cuda-nvdisasm

.PHONY: demo test test-all test-tunix test-lm-eval lint notebooks env

# At 16 tokens a step, the long prompt is still in prefill while the short ones decode.
demo: env
	$(VENV)/bin/jax-paged-attn generate --max-num-batched-tokens 16 \
		"The capital of France is" \
		"def fibonacci(n):" \
		"Photosynthesis is the process by which green plants use the energy of sunlight to turn"

test: env
	$(VENV)/bin/python -m pytest -n $(JOBS) --dist worksteal $(TESTS)

# The slow and exhaustive tests too, with both compilers.
# Needs x86-64 Linux, Python 3.12 and 24 GB of memory.
test-all:
	$(if $(EXTRAS),,JAX_PLATFORMS=cpu) REQUIRE_COMPILERS='$(COMPILERS)' \
		$(MAKE) test VENV=$(if $(filter file,$(origin VENV)),.venv-compilers,$(VENV)) \
		PINS='$(foreach kind,$(COMPILERS),$(or $(PINS_$(kind)),$(error no compiler $(kind)))) $(PINS)' \
		TESTS='$(if $(filter file,$(origin TESTS)),,$(TESTS))'

# Tunix's learners on our rollout. Tunix needs Python 3.12, and an older jax than the other targets'.
test-tunix:
	JAX_PLATFORMS=cpu $(MAKE) test EXTRAS=tunix \
		TESTS='$(if $(filter file,$(origin TESTS)),tests/integrations/test_tunix.py,$(TESTS))'

# lm-evaluation-harness on our model and on its own for transformers, which brings torch.
test-lm-eval:
	JAX_PLATFORMS=cpu $(MAKE) test EXTRAS=lm-eval PINS='"lm-eval[hf]" $(PINS)' \
		TESTS='$(if $(filter file,$(origin TESTS)),tests/integrations/test_lm_eval.py,$(TESTS))'

# Runs the notebooks, or those in NOTEBOOKS, and stores their outputs.
notebooks: env
	$(VENV)/bin/python -m notebooks.execute $(NOTEBOOKS)

lint: env
	$(VENV)/bin/python -m pip install --quiet ruff==0.17.8 mypy==2.5.0
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Installs again whenever the request or pyproject.toml has changed.
env:
	@request="$$(echo $(CURDIR) $(INSTALL); cksum pyproject.toml)"; \
	if [ "$$request" != "$$(cat $(VENV)/.request 2>/dev/null)" ]; then \
		echo "Installing into $(VENV) ..." && \
		$(PYTHON) -m venv $(VENV) && \
		$(VENV)/bin/python -m pip install --quiet --no-compile $(INSTALL) && \
		echo "$$request" > $(VENV)/.request; \
	fi
