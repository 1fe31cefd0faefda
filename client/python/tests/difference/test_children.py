"""A rank's children are not drawn into the job, and can use its MASTER_ADDR."""

import pytest

from cluster import need_tools
from difference.commands import require_same_on, watched_on_request

pytestmark = pytest.mark.timeout(700)

LAUNCHERS = {
    "srun": "srun -N2 {set_master}",
    "ringd-run": "srun -N2 {ringd_run} {set_master}",
    "mpirun": "mpirun.openmpi --host node01,node02 {forward} {set_master}",
}
ALL = "evaluator store_reader loader saver"


def run_parent(cluster, launcher, arguments, **options):
    need_tools(LAUNCHERS[launcher].split()[0])
    require_same_on(cluster, f"{LAUNCHERS[launcher]} python {{stock}}/parent.py {arguments}", **options)


def test_children_under_a_bare_launcher(cluster):
    run_parent(cluster, "srun", "evaluator loader saver")


@watched_on_request
def test_a_store_of_the_ranks_own_where_the_launcher_names_no_hosts(cluster, modes):
    run_parent(cluster, "mpirun", "own-store", modes=modes)


@pytest.mark.long
@pytest.mark.parametrize("store", ["", "own-store"])
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_all_children_under_each_launcher(cluster, launcher, store):
    run_parent(cluster, launcher, f"{store} {ALL}")
