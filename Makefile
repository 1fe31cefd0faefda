.DEFAULT_GOAL := all

PREFIX ?= $(HOME)/.local
CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/ringd
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo unknown)
GO_LDFLAGS = -X main.version=$(VERSION)
# The wheel is built this way, so all builds share Go's cache.
export GOFLAGS += -trimpath

include make/*.mk

.PHONY: all help demo clean bin/ringd

all: bin/ringd lib ## Build the ringd program and the C library into bin/

bin/ringd:
	CGO_ENABLED=0 go build -ldflags '$(GO_LDFLAGS)' -o $@ ./cmd/ringd

demo: bin/ringd ## Run checked all-reduces over a ring of two daemons on this machine
	bin/ringd run -n 4 --nodes 2 -- bin/ringd bench --sizes 8,4K,64K,1M,25M

clean: ## Remove what was built; downloaded tools stay in the cache folder
	rm -rf bin build dist

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
