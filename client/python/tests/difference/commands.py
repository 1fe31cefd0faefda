"""Runs a command line on the head of the test cluster. The output is its stdout, and the files *.out that its ranks write.

A line may have these fields:

{ringd_run}   ringd run with the mode's flag, or nothing in the plain run. In a line that lacks it, the mode's variable is set.
{forward}     the flags with which mpirun takes the variables to other hosts.
{set_master}  a wrapper that sets MASTER_ADDR and MASTER_PORT, as a user of Gloo must. It is left out where ringd must supply them.
{set_all}     the same, for all of torch's variables.
{mode}        the mode's name.
{stock}       the folder of the stock scripts.
"""

import os
from pathlib import Path

import pytest

from difference.baselines import remembered
from difference.harness import NAMED, PLAIN, REPLACED, WATCHED, Outcome, require_same

STOCK = Path(__file__).parents[1] / "stock"
WRAPPER = Path(__file__).with_name("set-variables")
LIMIT_SECONDS = 200

# For slow jobs, which make test runs only replaced.
watched_on_request = pytest.mark.parametrize(
    "modes", [pytest.param([REPLACED], id="replaced"), pytest.param([WATCHED], id="watched", marks=pytest.mark.long)]
)


def require_same_on(cluster, line, **options):
    require_same(lambda mode: baseline(cluster, line) if mode is PLAIN else run_line(cluster, line, mode), **options)


def baseline(cluster, line):
    return remembered(line, lambda: run_line(cluster, line, PLAIN))


def run_line(cluster, line, mode):
    variables = mode.variables(has_flag="{ringd_run}" in line)
    if mode is PLAIN:
        # So the run that the others are held to owes nothing to ringd.
        variables["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    forwarded = [*variables, "PATH", "OMP_NUM_THREADS", *({"PYTHONPATH"} & os.environ.keys())]
    has_source = mode in (REPLACED, NAMED) or (mode is not PLAIN and "{ringd_run}" in line)
    command = line.format(
        ringd_run=f"ringd run {mode.flag} --" if mode.flag else "",
        forward=" ".join(f"-x {name}" for name in forwarded),
        set_master="" if has_source else f"{WRAPPER} master",
        set_all="" if has_source else f"{WRAPPER} all",
        mode=mode.name,
        stock=STOCK,
    )
    folder, settings = cluster.folder(), [f"{name}={value}" for name, value in variables.items()]
    script = f'timeout -k 10 {LIMIT_SECONDS} sh -c "$0" >stdout 2>stderr; echo $?'
    code = int(cluster.on("head", "env", *settings, "sh", "-c", script, command, cwd=folder))
    if code:
        # What is left of this job would keep the nodes from the next.
        cluster.on("head", "scancel", "--partition=main")
    outputs = {path.name: path.read_text().splitlines() for path in folder.glob("*.out")}
    # The ranks share stdout, and may write into the middle of each other's lines.
    outputs["stdout"] = sorted((folder / "stdout").read_text().split())
    return Outcome([code], outputs, f"$ {' '.join(settings)} {command}\n{(folder / 'stderr').read_text()}")
