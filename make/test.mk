.PHONY: test quick test-tools test-setup launchers race-build go-test package-test job-test beside-job-test rdma-test install-test \
	overload-test algorithm-test race-test new-slurm-test site-test cuda-test port-test generated-test optional-venv optional-python-test record lint go-lint shell-lint

# $(call with,WHAT,CHECK,COMMAND) runs COMMAND if CHECK succeeds. Otherwise it says what is missing.
with = if { $(2); } >/dev/null; then $(3); \
	elif [ "$$RINGD_TEST_ALL" = 1 ]; then echo "$@ needs $(1), and RINGD_TEST_ALL=1 forbids skipping" >&2; exit 1; \
	else echo "SKIPPED in $@: needs $(1)"; fi

# A target runs one package at a time, so that make alone decides how loaded the machine is. Tests build programs
# that Go's test cache does not see. gotestsum ends with a list of what was skipped, and why.
GO_TEST = GORACE=atexit_sleep_ms=0 '$(CACHE)/bin/gotestsum' --format-hide-empty-pkg -- -p 1 -count 1 -vet off
GO_LINT = '$(CACHE)/bin/golangci-lint' run

go_folders = $(sort $(dir $(shell $(1))))
CUDA_TESTS = $(call go_folders,grep -rlE '^//go:build (.* )?cuda' --include '*_test.go' ./client ./cmd ./internal ./tests)
# ./... leaves these out.
TESTDATA_PROGRAMS = $(call go_folders,find ./client ./cmd ./daemon ./internal ./tests -path '*/testdata/*' -name '*.go')

PACKAGES = $(shell go list ./... | grep -v /tests/)
# These run long simulations in one goroutine, which the race detector would only make ten times as slow.
SIMULATIONS = $(shell go list ./ring ./daemon/internal/agree ./daemon/internal/restart)
JOB_PACKAGES = $(shell go list ./tests/... | grep -vE '/tests/(rdma|install)')
OVERLOAD = TestOverloadIsNoDeath

# Each round keeps two cores busy. With more at once, ranks that wait for each other waste time and miss their deadlines.
test: ## Run all tests that this machine allows; RINGD_TEST_ALL=1 forbids skipping
	@$(MAKE) -j3 --no-print-directory test-setup
	@status=0; for round in 'job-test beside-job-test' optional-python-test rdma-test overload-test; do \
		$(MAKE) -j2 --keep-going --no-print-directory $$round || status=1; \
	done; exit $$status

beside-job-test:
	@status=0; for target in package-test install-test cuda-test race-test port-test generated-test; do \
		$(MAKE) $$target || status=1; \
	done; exit $$status

quick: test-tools ## Run the packages' own tests and the Python collectives: about three minutes
	@$(GO_TEST) -p 2 $(PACKAGES)
	@$(call with,Python 3,command -v python3,$(MAKE) python-test PYTEST_FLAGS='-n 0 client/python/tests/test_collectives.py')

test-tools:
	@scripts/fetch-tool gotestsum

test-setup: optional-venv race-build

optional-venv:
	@$(call with,Python 3,command -v python3,$(MAKE) venv)
	@$(call with,Python 3 and micromamba,command -v python3 && command -v micromamba,$(MAKE) jax-venv)

launchers: test-tools
	@$(call with,Open MPI 5 with MPICH 5 and Apptainer,scripts/fetch-tool ompi5 && scripts/fetch-tool mpich5 && scripts/fetch-tool apptainer,true)

race-build: launchers
	go build -race ./...

go-test: package-test job-test rdma-test install-test overload-test ## Run all Go tests

package-test: launchers ## Run the Go and C packages' own tests, with the race detector
	@$(GO_TEST) -race $(filter-out $(SIMULATIONS),$(PACKAGES))
	@$(GO_TEST) $(SIMULATIONS)

job-test: launchers ## Run whole jobs: under launchers, with faults, and from the manual
	@$(GO_TEST) -race -timeout 20m -skip $(OVERLOAD) $(JOB_PACKAGES)

algorithm-test: test-tools ## Run every algorithm on each number of nodes up to 70, over TCP and the fake fabric
	$(GO_TEST) -run EveryAlgorithm ./internal/data/link -most-nodes 70

rdma-test: test-tools ## Run jobs over real verbs, in emulated guests
	$(GO_TEST) -race -timeout 20m ./tests/rdma/...

install-test: test-tools ## Use what make install and make dist produce
	$(GO_TEST) -race -timeout 20m ./tests/install

overload-test: test-tools ## Run a job on overloaded processors; no other test can keep its deadlines beside this one
	$(GO_TEST) -race -run $(OVERLOAD) ./tests/faults

race-test: test-tools ## Strike jobs whose daemons and ranks are built with the race detector
	$(GO_TEST) ./tests/chaos -race-jobs

new-slurm-test: ## Run the launcher tests on the Slurm and MPIs of Debian SUITE=trixie; needs root, mmdebstrap and bubblewrap
	scripts/in-newer-debian $(or $(SUITE),trixie) go test -count 1 -timeout 20m ./tests/launch

site-test: ## Run batch jobs under cgroups and with make-believe GPUs, on this Slurm and that of SUITE; needs version 1 of cgroups
	TC_SITE=1 go test -count 1 -tags site -run 'ABatchJob|Steps' ./tests/launch
	TC_SITE=1 scripts/in-newer-debian $(or $(SUITE),trixie) go test -count 1 -tags site -run 'ABatchJob|Steps' ./tests/launch

cuda-test: test-tools ## Test the GPU code against a stand-in driver
	@$(call with,g++ and a CUDA 12 header,command -v g++ && scripts/cuda-header,$(MAKE) cuda-tagged-test)

.PHONY: cuda-tagged-test
cuda-tagged-test:
	$(CUDA_ENV) $(GO_TEST) -tags cuda $(CUDA_TESTS)

port-test: test-tools ## Build without cgo and for arm64, and test the portable and NEON kernels
	CGO_ENABLED=0 go build ./...
	CGO_ENABLED=0 GOARCH=arm64 go build ./...
	$(GO_TEST) -tags purego ./internal/data/kernel
	@$(call with,qemu-aarch64,command -v qemu-aarch64,GOARCH=arm64 $(GO_TEST) -exec qemu-aarch64 ./internal/data/kernel)

generated-test: ## Check that the assembly and the PTX match their sources
	before=$$(cat internal/data/kernel/*.s | cksum) && go generate ./internal/data/kernel && \
		[ "$$before" = "$$(cat internal/data/kernel/*.s | cksum)" ] || \
		{ echo "internal/data/kernel/*.s did not match its generator; commit the new files" >&2; exit 1; }
	@$(call with,micromamba,command -v micromamba || [ -x '$(CACHE)/cuda/bin/nvcc' ],$(MAKE) check-ptx)

optional-python-test:
	@$(call with,Python 3,command -v python3,$(MAKE) --keep-going python-test oldest-torch-test)

record: ## Write the record that tests/promise compares with, from the commit RELEASE; needs make venv
	commit=$$(git rev-parse --verify '$(or $(RELEASE),$(error name a commit with RELEASE=))^{commit}') && \
		folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && git archive "$$commit" | tar -x -C "$$folder" && \
		RINGD_TEST_ALL=1 go test -count 1 ./tests/promise -release "$$folder" && echo "$$commit" >tests/promise/testdata/record/commit

lint: go-lint shell-lint python-lint ## Run golangci-lint, shellcheck, ruff and mypy

# A shared cache would give the linter the paths of another checkout: its own always, and Go's with -trimpath.
go-lint: export GOLANGCI_LINT_CACHE = $(CURDIR)/build/lint
go-lint: GOFLAGS := $(filter-out -trimpath,$(GOFLAGS))
go-lint:
	@scripts/fetch-tool golangci-lint
	$(GO_LINT) ./...
	$(CUDA_ENV) $(GO_LINT) --build-tags cuda,realgpu,site ./... $(TESTDATA_PROGRAMS)
	cd internal/data/kernel/gen && $(GO_LINT) ./...

shell-lint:
	@$(call with,shellcheck,command -v shellcheck,shellcheck $$(grep -rlE '^#!/(usr/)?bin/(env )?(ba)?sh' .ci client examples scripts tests))
