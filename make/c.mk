# The C library. Including this file must not choose the default target.
c_saved_goal := $(.DEFAULT_GOAL)

.PHONY: lib c-test

lib: ## Build bin/libringd.so, and bin/ringd.pc for programs that use it from the checkout
	client/c/build bin
	ln -sf libringd.so.1 bin/libringd.so
	sed -e 1d -e 's|^libdir=.*|libdir=$${pcfiledir}|' -e 's|^includedir=.*|includedir=$${pcfiledir}/../client/c|' \
		client/c/ringd.pc >bin/ringd.pc

c-test: ## Compile C programs through pkg-config and run them as ranks
	go test ./client/c/...

.DEFAULT_GOAL := $(c_saved_goal)
