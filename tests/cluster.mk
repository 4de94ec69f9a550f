# The tests and benchmark of several nodes, which tests/cluster/nodes.py makes out of namespaces.

.PHONY: test-cluster bench-cluster

# Without a network even out here, and as root in there for whoever is not.
ISOLATED := unshare --net $(if $(filter 0,$(shell id -u)),,--map-root-user) env

test-cluster: ## Run tensord on two nodes under torchrun and Ray (ARGS=... goes to pytest)
	$(call need,build cluster)
	@$(SUBMAKE) package
	$(ISOLATED) $(RUN) -m pytest tests/cluster $(ARGS)

bench-cluster: ## Time tensord on two nodes, beside TorchRL's Ray replay buffer
	$(call need,build cluster)
	@$(SUBMAKE) package
	$(ISOLATED) $(RUN) bench/cluster.py $(ARGS)
