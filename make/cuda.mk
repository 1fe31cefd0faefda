# GPU support. Build or test with:  $(CUDA_ENV) go build -tags cuda ...

# Looked up on first use and then remembered, so that targets with no GPU code fetch nothing.
CUDA_INCLUDE = $(eval CUDA_INCLUDE := $(or $(shell scripts/cuda-header),$(error no CUDA 12 header)))$(CUDA_INCLUDE)

# The -L puts the loader's empty libcuda.a ahead of any real libcuda.so on the build host.
CUDA_ENV = CGO_ENABLED=1 CGO_CFLAGS="'-I$(CUDA_INCLUDE)' $(or $(CGO_CFLAGS),-O2 -g)" \
	CGO_LDFLAGS="'-L$(CURDIR)/internal/gpu/loader' $(CGO_LDFLAGS)"

# Including this file must not choose the default target.
cuda_saved_goal := $(.DEFAULT_GOAL)

.PHONY: gpu gpu-check ptx check-ptx

gpu: lib ## Build the C library, and a bin/ringd whose bench can use a GPU
	GO_LDFLAGS='$(GO_LDFLAGS)' client/c/build bin ringd

gpu-check: ## Build build/gpu-check, a folder that checks and times ringd on a machine with a GPU and PyTorch
	@scripts/fetch-tool zig
	ZIG='$(CACHE)/zig/ziglang/zig' GO_LDFLAGS='$(GO_LDFLAGS)' scripts/gpu-check/build build/gpu-check

ptx: ## Regenerate the embedded PTX from the kernels' source
	scripts/cuda-ptx write

check-ptx: ## Check that the PTX is current and assembles for sm_80 and sm_90
	scripts/cuda-ptx check

.DEFAULT_GOAL := $(cuda_saved_goal)
