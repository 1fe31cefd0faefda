"""Unedited JAX programs under --replace-backend."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from difference.commands import STOCK
from difference.harness import REPLACED, WATCHED, Mode, Outcome, require_same
from guests import RINGD, Background, python_with_jax
from ranks import ROOT, finish, free_port, run
from test_elastic_slurm import Job
from test_mpi import OPEN_MPI, VARIABLES

START = """import os, signal, sys, time, jax, jax.numpy as jnp
rank = int(os.environ["RANK"])
first = f"127.0.0.1:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(first, 2, rank, cluster_detection_method="deactivate")
def total(count, dtype="float32"):
    return float(jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jnp.ones((jax.local_device_count(), count), dtype))[0, 0])
"""
# ringd cannot watch the Gloo inside XLA, and says so in a plain line.
LEFT_ALONE = Mode(WATCHED.name, flag=WATCHED.flag)
# This lends the package ringd, which reads stacks.
WITH_PACKAGE = {"PYTHONPATH": str(ROOT / "client/python")}


def command(script, *flags):
    return [RINGD, "run", "-n", "2", "--nodes", "2", *flags, "--", python_with_jax(), "-c", START + script]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("modes", [[REPLACED], pytest.param([LEFT_ALONE], marks=pytest.mark.long)], ids=["replaced", "watched"])
def test_every_collective_gives_what_gloo_gives(tmp_path, modes):
    def outcome(mode):
        folder, flags = Path(tempfile.mkdtemp(dir=tmp_path)), [mode.flag] if mode.flag else []
        # The plain run fills this cache with programs that have not been rewritten.
        cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        done = finish(
            RINGD, "run", "-n", "4", "--nodes", "2", *flags, "--", python_with_jax(), STOCK / "jax_calls.py", cwd=folder, limit=250, **cache
        )
        assert ("[Gloo]" in done.stdout) == (mode is not REPLACED), done.stdout + done.stderr
        return Outcome([done.returncode], {path.name: path.read_text().splitlines() for path in folder.glob("*.out")}, done.stderr)

    require_same(outcome, modes=modes)


OTHER_PLATFORM = """import jax.extend.backend
jax.extend.backend.register_backend_factory("accelerator", lambda: 1 / 0, priority=400, fail_quietly=True)
"""


@pytest.mark.parametrize(
    ("flag", "script", "total", "line"),
    [
        (
            "--replace-backend",
            "jax.config.update('jax_num_cpu_devices', 2)\n",
            4,
            "keeps JAX's own collectives, since it has 2 CPU devices",
        ),
        ("--replace-backend", OTHER_PLATFORM, 2, "left alone, since JAX runs it on accelerator"),
        ("--replace-backend", "if rank: os.environ['RINGD_TASK_SIZE'] = '3'\n", 2, "since JAX has 2 processes, and the launcher 3"),
        ("--watch", "", 2, "cannot watch JAX's own Gloo"),
    ],
    ids=["devices", "accelerator", "one objects", "watched"],
)
def test_a_job_that_ringd_cannot_serve_keeps_gloo(flag, script, total, line):
    shown = 'print(f\'<{total(4)} {"libringd.so" in open("/proc/self/maps").read()}>\', flush=True)'
    done = finish(*command(script + shown, flag))
    assert done.returncode == 0 and done.stdout.count(f"<{total}.0 False>") == 2, done.stdout + done.stderr
    (said,) = [text for text in done.stderr.splitlines() if "ringd" in text]
    assert line in said


def test_a_mismatch_is_raised_and_reported(tmp_path):
    done = finish(*command("total(8); total(300 + rank)", "--replace-backend", "--report", "report.json"), cwd=tmp_path)
    errors = re.findall(r"Error: .*ringd: (all-reduce #\d+ mismatch: .*)", done.stderr)
    assert done.returncode != 0 and len(errors) == 2, done.stderr
    for text in *errors, json.dumps(json.loads((tmp_path / "report.json").read_text())):
        assert all(f"rank {rank} (local{rank}) called all-reduce of {300 + rank} float32 (sum)" in text for rank in (0, 1)), text


def test_a_hang_shows_its_line_and_an_exception_ends_the_others_wait(tmp_path):
    script = "total(8)\ndef load():\n    while not os.path.exists('go'): time.sleep(0.05)\n    raise KeyError\nif rank: load()\ntotal(8)"
    with Background(tmp_path, *command(script, "--replace-backend"), **WITH_PACKAGE) as job:
        job.wait_for(lambda: any(c["rank"] == 1 and "line 9, in load" in (c["stack"] or "") for c in job.status().get("culprits", [])))
        assert job.status()["groups"][0]["role"] == "carries its calls in place of JAX's Gloo"
        (tmp_path / "go").touch()
        assert job.end() != 0
    assert re.search(r"Error: .*ringd: rank 1 \(local1\) aborted: it ended with KeyError", job.log()), job.log()


BESIDE_MPI = """import os, jax, jax.numpy as jnp, numpy as np
from mpi4py import MPI
world = MPI.COMM_WORLD
jax.distributed.initialize(f"127.0.0.1:{os.environ['PORT']}", cluster_detection_method="mpi4py")
psum = jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")
world.Allreduce(MPI.IN_PLACE, large := np.ones(1 << 22))
print(f"<{psum(jnp.ones(1)).item()} {large[-1]}>", flush=True)
world.Barrier() if world.rank else psum(jnp.ones(1)).item()
"""


def test_a_deadlock_between_jax_and_mpi_is_named(tmp_path):
    wrapped = [RINGD, "run", "--replace-backend", "--", python_with_jax(), "-c", BESIDE_MPI]
    variables = {**VARIABLES, "MPI4PY_LIBMPI": OPEN_MPI.library(), "PORT": free_port()}
    with Background(tmp_path, *OPEN_MPI.mpirun(2), *wrapped, **variables) as job:
        job.wait_for(lambda: job.log().count("<2.0 2.0>") == 2)
        wanted = r"0 waiting in all-reduce #\d+ for rank 1;1 waiting in MPI_Barrier #\d+ on MPI_COMM_WORLD for rank 0"
        job.wait_for(lambda: re.fullmatch(wanted, ";".join(f"{rank} {state}" for rank, state in job.culprits())))
    assert "in place of MPI" in job.log() and "in place of JAX's Gloo" in job.log()


SPLIT = """import numpy as np
from jax import lax
mesh, rows = jax.make_mesh((2,), ("x",)), jax.P("x")
def compiled(function, x, **options):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False), **options).lower(x).compile()
def shift(x):
    return lax.ppermute(x, "x", [(0, 1), (1, 0)])
def each(x):
    along = [(lax.all_gather(x, "x", axis=a, tiled=True), lax.psum_scatter(x, "x", scatter_dimension=a, tiled=True)) for a in range(3)]
    looped = lax.fori_loop(0, 3, lambda _, y: lax.psum(y, "x") - shift(y), x)
    return along, looped, lax.psum((x * 2, x[:1, 0, 0]), "x"), lax.all_to_all(x, "x", 2, 1, tiled=True), lax.ppermute(x, "x", [(0, 1)])
def results(dtype):
    whole = np.random.default_rng(1).integers(-9, 9, (4, 6, 10)).astype(dtype)
    x = jax.make_array_from_callback(whole.shape, jax.NamedSharding(mesh, rows), lambda index: whole[index])
    program = compiled(lambda x: each(x), x, donate_argnums=0)
    return program.as_text().count(" all-gather("), [np.asarray(y.addressable_data(0)).tolist() for y in jax.tree.leaves(program(x))]

huge = jax.ShapeDtypeStruct((2, 1 << 30), "float32", sharding=jax.NamedSharding(mesh, rows))
assert compiled(shift, huge).as_text().count(" collective-permute(") == 2
for dtype in "float32", "float16":
    hlo = sys.modules["jax_plugins.ringd_cpu.hlo"]
    hlo._MOST_COUNT = 120
    gathers, whole = results(dtype)
    hlo._MOST_COUNT = 19
    assert gathers and results(dtype) == (7 * gathers, whole)"""


def test_a_count_that_xla_would_cut_short_is_split():
    run(*command(SPLIT, "--replace-backend"))


@pytest.mark.timeout(600)
def test_the_example_resumes_from_orbax_on_a_spare(cluster):
    example, steps = [python_with_jax(), ROOT / "examples/jax/train.py", "saved"], "1500"
    undisturbed = cluster.on("head", "srun", "-N2", *example, steps, cwd=cluster.folder())
    with Job(
        cluster, "RINGD_DEAD_AFTER=4s RINGD_CHECKPOINTS=saved", "", *example, steps, script=ROOT / "examples/spares/train.sbatch"
    ) as job:
        job.wait_for("a checkpoint", lambda: "step 300 loss" in job.output())
        cluster.control("cut", "node02")
        try:
            job.wait_for("the spare", lambda: "resumed after step" in job.output())
        finally:
            cluster.control("heal", "node02")
        assert job.end() == "COMPLETED", job.output()
    assert "node03 takes the place of node02" in job.output() and job.output().count("ringd carries") == 2, job.output()
    last = re.compile(f"step {steps} loss .*")
    assert last.findall(job.output()) == last.findall(undisturbed) != []
