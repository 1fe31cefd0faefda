"""Generated programs. DIFFERENCE_PROGRAMS says how many, and DIFFERENCE_SEED is the seed of the first."""

import os

import pytest

from difference.forked import nodes_of, run_forked
from difference.generator.program import generate
from difference.generator.runtime import run_programs
from difference.harness import find_differences

FIRST, COUNT = int(os.environ.get("DIFFERENCE_SEED", 1)), int(os.environ.get("DIFFERENCE_PROGRAMS", 30))
BATCH = 20


def batches():
    """Programs of one layout run in the same processes, one after another, until one of them ends a process."""
    unfinished = {}
    for program in map(generate, range(FIRST, FIRST + COUNT)):
        batch = unfinished.setdefault(program.layout, [])
        batch.append(program)
        if program.ends_a_process or len(batch) == BATCH:
            yield unfinished.pop(program.layout)
    yield from unfinished.values()


def differences_in(programs):
    nodes = nodes_of(programs[0].layout)

    def run(mode):
        variables = [{"RINGD_NODE_NAME": node, **mode.variables()} for node in nodes]
        return run_forked([(run_programs, (rank, len(nodes), programs), own) for rank, own in enumerate(variables)])

    return find_differences(run)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("programs", list(batches()), ids=lambda programs: f"{programs[0].layout}-from-seed-{programs[0].seed}")
def test_generated_programs(programs):
    if not (together := differences_in(programs)):
        return
    for program in programs:
        if alone := together if len(programs) == 1 else differences_in([program]):
            again = f"make difference PROGRAMS=1 SEED={program.seed} PYTEST_FLAGS='-k generated'"
            pytest.fail(f"seed {program.seed} fails. To run it again: {again}\n{program.source}\n{alone}", pytrace=False)
    seeds = [program.seed for program in programs]
    pytest.fail(
        f"seeds {seeds} failed in a row, but none fails alone. python -m difference.generator shows each.\n{together}", pytrace=False
    )
