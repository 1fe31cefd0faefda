.PHONY: bench

bench: bin/ringd ## Measure ringd and its peers for docs/performance.md; BENCH=--help lists the choices
	python3 scripts/bench/main.py $(BENCH)
