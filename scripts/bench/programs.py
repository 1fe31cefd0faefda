"""Whole MPI programs on Open MPI 4, plain and under ringd."""

import tempfile
import time
from pathlib import Path

from contenders import python_with_jax
from hosts import RINGD, ROOT, Hosts, RunError, ranks_per_node, run
from samples import Results, show_layout, show_number, table

MODES = {"Plain": [], "`--watch`": [RINGD, "run", "--watch", "--"], "`--replace-backend`": [RINGD, "run", "--replace-backend", "--"]}
HPCC_INPUT = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
MELT = Path("/usr/share/lammps/examples/melt/in.melt")


def seconds(hosts: Hosts, layout: str) -> dict[str, float]:
    """Each is the time of the whole mpirun."""
    ranks = sum(ranks_per_node(layout))
    mpirun = ["mpirun.openmpi", "--bind-to", "none", "-H", hosts.slots(layout), "-n", str(ranks), "-x", "OMP_NUM_THREADS=1"]
    programs = {
        "hpcc": ["hpcc"],
        "LAMMPS": ["lmp", "-in", "in.melt"],
        "mpi4py": ["env", "MPI4PY_LIBMPI=libmpi.so.40", python_with_jax(), str(ROOT / "examples/mpi/train.py"), "300"],
    }
    found = {}
    with tempfile.TemporaryDirectory(dir=hosts.env["HOME"]) as name:
        folder, lines = Path(name), HPCC_INPUT.read_text().splitlines()
        lines[5], lines[10], lines[11] = "2000 Ns", "1 Ps", f"{ranks} Qs"
        (folder / "hpccinf.txt").write_text("\n".join(lines) + "\n")
        (folder / "in.melt").write_text(MELT.read_text() + "\nrun 2250\n")
        for program, command in programs.items():
            for mode, wrapper in MODES.items():
                start = time.monotonic()
                run(hosts.on("head", ["env", "-C", name, *mpirun, *wrapper, *command]), hosts.env)
                found[f"{program}/{mode}"] = time.monotonic() - start
        if (folder / "hpccoutf.txt").read_text().count("Success=1") != len(MODES):
            raise RunError("hpcc has failed its own checks")
    return found


def side_by_side(results: Results) -> str:
    programs = dict.fromkeys(series.partition("/")[0] for series in results.series)
    rows = (
        [program, show_layout(layout), *(show_number(results.cell(layout, f"{program}/{mode}", 0)) for mode in MODES)]
        for program in programs
        for layout in results.layouts
    )
    return table(["Seconds", "Layout", *MODES], rows, labels=2)
