# The long runs of tests/chaos/. Short ones are in tests/test_chaos.py.

.PHONY: chaos soak

SEED ?= 0
SOAK_SECONDS ?= 1800
# With the toolkit, some of the data lives on the stand-in driver's GPU.
CHAOS = PYTHONPATH="$(CURDIR)/client/python:$(CURDIR)/tests" $(if $(NVCC),$(WITH_STANDIN)) \
    $(PYTHON) -m chaos --seed $(SEED) $(if $(NVCC),--cuda)

chaos: ## Kill, stop, interrupt and fork clients 12,000 times, and kill 100 daemons (SEED=n)
	$(call need,build demo)
	@$(SUBMAKE) package $(if $(NVCC),standin)
	$(CHAOS) --faults 12000 --daemon-kills 100

soak: ## Check that memory stays flat over 30 minutes of mixed work (SOAK_SECONDS=n)
	$(call need,build demo)
	@$(SUBMAKE) package $(if $(NVCC),standin)
	$(CHAOS) --soak-seconds $(SOAK_SECONDS)
