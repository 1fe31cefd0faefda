.PHONY: chaos

FAULTS ?= 1000
SEED ?= 1

chaos: ## Strike random jobs with FAULTS=1000 random faults, from SEED=1; make test runs 60
	go test ./tests/chaos -count 1 -v -timeout 0 -parallel 4 -faults $(FAULTS) -seed $(SEED)
