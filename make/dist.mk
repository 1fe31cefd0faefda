.PHONY: install dist

DIST ?= dist
ARCHES ?= amd64 arm64

install: ## Install the program, the C library and the manual under PREFIX (default ~/.local)
	GO_LDFLAGS='$(GO_LDFLAGS)' scripts/install '$(DESTDIR)$(PREFIX)'

dist: ## Pack the same into dist/, for amd64 and arm64 with glibc 2.28 or later
	@scripts/fetch-tool zig
	set -e; mkdir -p '$(DIST)'; for arch in $(ARCHES); do \
		name='ringd-$(VERSION)'-linux-$$arch; \
		GOARCH=$$arch ZIG='$(CACHE)/zig/ziglang/zig' GO_LDFLAGS='$(GO_LDFLAGS) -s' scripts/install '$(DIST)'/"$$name"; \
		tar -C '$(DIST)' --owner=0 --group=0 --sort=name -czf '$(DIST)'/"$$name.tar.gz" "$$name"; \
		rm -r '$(DIST)'/"$$name"; \
	done
