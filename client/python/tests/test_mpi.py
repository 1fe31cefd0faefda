"""Unedited MPI programs under --watch and --replace-backend."""

import functools
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from cluster import missing, need_tools
from difference.commands import STOCK, require_same_on
from difference.harness import Outcome, require_same
from guests import CACHE, RINGD, Background, python_with_jax
from ranks import ROOT, finish, run

VARIABLES = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_CC": "cc", "MPICH_CC": "cc"}


@dataclass(frozen=True)
class Mpi:
    # It is Debian's, whose tools have a suffix, or conda-forge's, in a folder of the cache.
    suffix: str = ""
    folder: str = ""

    def tool(self, name):
        if not (path := shutil.which(CACHE / self.folder / "bin" / name if self.folder else name + self.suffix)):
            missing(f"{name} of {self.folder or self.suffix}")
        return str(path)

    def mpirun(self, ranks=3):
        flags = [] if "mpich" in self.suffix + self.folder else ["--oversubscribe", "--bind-to", "none", "--mca", "btl", "^tcp"]
        return [self.tool("mpirun"), *flags, "-n", str(ranks)]

    def library(self):
        name = "libmpi.so.12" if "mpich" in self.folder else "libmpi.so.40"
        return str(CACHE / self.folder / "lib" / name) if self.folder else name

    def compiler(self):
        path = [f"-Wl,-rpath,{CACHE / self.folder / 'lib'}"] if self.folder else []
        return [self.tool("mpicc"), "-g", "-O1", "-pthread", *path]

    def compile(self, source, program, *flags):
        run(*self.compiler(), "-o", program, source, *flags, **VARIABLES)
        return program


OPEN_MPI, MPICH = Mpi(suffix=".openmpi"), Mpi(folder="mpich5")
MPIS = [
    pytest.param(OPEN_MPI, id="openmpi4"),
    pytest.param(MPICH, id="mpich5"),
    pytest.param(Mpi(folder="ompi5"), id="openmpi5", marks=pytest.mark.long),
    pytest.param(Mpi(suffix=".mpich"), id="mpich4", marks=pytest.mark.long),
]
on_each_mpi = pytest.mark.parametrize("mpi", MPIS)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    return functools.cache(lambda mpi, name: mpi.compile(STOCK / f"{name}.c", folder / f"{name}{mpi.suffix}{mpi.folder}"))


def written(tmp_path, text, name="program.c"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


def require_same_here(tmp_path, launcher, command, read, *, files=(), **variables):
    """read(folder, stdout) gives the outputs."""

    def outcome(mode):
        folder, wrapper = Path(tempfile.mkdtemp(dir=tmp_path)), [RINGD, "run", mode.flag, "--"] if mode.flag else []
        for name, text in files:
            (folder / name).write_text(text)
        done = finish(*launcher, *wrapper, *command, cwd=folder, limit=200, **VARIABLES, **mode.variables(has_flag=True), **variables)
        return Outcome([done.returncode], read(folder, done.stdout), done.stderr)

    require_same(outcome)


def rank_files(folder, _):
    return {path.name: path.read_text().splitlines() for path in folder.glob("*.out")}


@pytest.mark.timeout(600)
@on_each_mpi
def test_every_call_gives_the_same(tmp_path, stock, mpi):
    require_same_here(tmp_path, mpi.mpirun(), [stock(mpi, "mpi_calls")], rank_files)


@pytest.mark.parametrize(
    ("mpi", "launcher"),
    [
        (OPEN_MPI, "srun -N2 -n3 --mpi=pmix"),
        pytest.param(OPEN_MPI, "mpirun.openmpi {forward} --bind-to none -H node01:2,node02:1", marks=pytest.mark.long),
        pytest.param(MPICH, "srun -N2 -n3 --mpi=pmi2", marks=pytest.mark.long),
    ],
)
def test_every_call_gives_the_same_on_two_nodes(cluster, mpi, launcher):
    variables = " ".join(f"{name}={value}" for name, value in VARIABLES.items())
    build = f"{variables} {' '.join(mpi.compiler())} -o calls {{stock}}/mpi_calls.c"
    require_same_on(cluster, f"{build} && {variables} OMPI_MCA_mpi_yield_when_idle=1 {launcher} {{ringd_run}} ./calls")


# mpi4py's wheel cannot load Debian's MPICH, whose library has another name.
@pytest.mark.parametrize("mpi", MPIS[:-1])
def test_mpi4py_trains_alike(tmp_path, mpi):
    def losses(_, stdout):
        found = [float(loss) for loss in re.findall(r"loss (\S+)", stdout)]
        assert len(found) == 2 and found[1] < found[0], stdout
        return {"losses": list(map(str, found))}

    command = [python_with_jax(), ROOT / "examples/mpi/train.py", "20"]
    require_same_here(tmp_path, mpi.mpirun(2), command, losses, MPI4PY_LIBMPI=mpi.library())


def test_hpcc_passes_its_checks(tmp_path):
    need_tools("hpcc")
    # Debian's example is for four ranks.
    given = (
        "2 a\n" * 2
        + "HPL.out\n8\n1\n600\n1\n80\n0\n1\n1\n2\n16.0\n1\n2\n1\n4\n1\n2\n1\n1\n1\n1\n1\n1\n2\n64\n0\n0\n1\n8\n#\n0\n1200\n0\n40\n"
    )

    def checks(folder, _):
        found = re.findall(
            r"(?m)^(Success=.*|\w+_Errors=.*|PTRANS_residual=.*|.*tests completed and.*)", (folder / "hpccoutf.txt").read_text()
        )
        assert "Success=1" in found
        return {"checks": found}

    require_same_here(tmp_path, OPEN_MPI.mpirun(2), ["hpcc"], checks, files=[("hpccinf.txt", given)])


def test_lammps_gives_its_usual_numbers(tmp_path):
    need_tools("lmp")
    if not (example := Path("/usr/share/lammps/examples/melt/in.melt")).exists():
        missing("lammps-examples")
    require_same_here(
        tmp_path, OPEN_MPI.mpirun(2), ["lmp", "-in", example], lambda _, stdout: {"steps": re.findall(r"(?m)^ +\d+ +[-\d. ]+$", stdout)}
    )


PROFILER = """#include <mpi.h>
#include <stdio.h>
int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    printf("MPI has %d\\n", count);
    return count > 3e6 ? 0 : PMPI_Allreduce(in, out, count, type, op, comm); /* as if the device had done it */
}
#define SEEN(name, count, ...) int name(const void *in, __VA_ARGS__) { return printf("MPI has %d\\n", count), 0; }
SEEN(MPI_Reduce_scatter_block, 1, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm)
SEEN(MPI_Allgather, 2, int count, MPI_Datatype type, void *out, int out_count, MPI_Datatype out_type, MPI_Comm comm)
SEEN(MPI_Alltoall, 3, int count, MPI_Datatype type, void *out, int out_count, MPI_Datatype out_type, MPI_Comm comm)"""
SUMS = """#include <mpi.h>
#include <sys/mman.h>
static float host[1 << 24], more[1 << 24];
int main(void) {
    int rank;
    MPI_Init(0, 0), MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    /* To the processor, a GPU's memory is addresses that it may not touch. */
    void *device = mmap(0, sizeof host, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MPI_Allreduce(MPI_IN_PLACE, host, 1000, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, host, 2000000, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, rank ? device : host, 4000000, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Reduce_scatter_block(host, more, 1 << 21, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Allgather(host, 1 << 21, MPI_FLOAT, more, 1 << 21, MPI_FLOAT, MPI_COMM_WORLD);
    MPI_Alltoall(host, 1 << 22, MPI_FLOAT, more, 1 << 22, MPI_FLOAT, MPI_COMM_WORLD);
    return MPI_Finalize();
}"""


@pytest.mark.parametrize(("flag", "left"), [("--watch", [1, 2, 3, 1000, 2000000, 4000000]), ("--replace-backend", [3, 1000, 4000000])])
def test_a_profiler_sees_what_ringd_leaves_to_mpi(tmp_path, flag, left):
    profiler = OPEN_MPI.compile(written(tmp_path, PROFILER, "profiler.c"), tmp_path / "profiler.so", "-shared", "-fPIC")
    program = OPEN_MPI.compile(written(tmp_path, SUMS), tmp_path / "sums")
    output = run(*OPEN_MPI.mpirun(2), "-x", f"LD_PRELOAD={profiler}", RINGD, "run", flag, "--", program, **VARIABLES)
    assert sorted(map(int, re.findall(r"MPI has (\d+)", output))) == sorted(left * 2)


@pytest.mark.parametrize(("ranks", "left"), [(2, [2, 1000, 2000000, 4000000]), (3, [1000, 4000000])])
def test_ranks_that_share_a_node_are_carried_from_smaller_sizes(cluster, ranks, left):
    folder = cluster.folder()
    profiler = OPEN_MPI.compile(written(folder, PROFILER, "profiler.c"), folder / "profiler.so", "-shared", "-fPIC")
    program = OPEN_MPI.compile(written(folder, SUMS), folder / "sums")
    wrapper = ["env", f"LD_PRELOAD={profiler}", "ringd", "run", "--replace-backend", "--transport", "tcp", "--"]
    output = cluster.on("head", "srun", "-N2", f"-n{ranks}", "--mpi=pmix", *wrapper, program)
    assert sorted(map(int, re.findall(r"MPI has (\d+)", output))) == sorted(left * ranks)


FLOOD = """#include <mpi.h>
enum { MESSAGES = 2000, BYTES = 30000 };
static char data[MESSAGES][BYTES];
static float values[1 << 21];
static MPI_Request requests[MESSAGES];
int main(void) {
    int rank;
    MPI_Init(0, 0), MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < 5; round++) {
        for (int i = 0; i < MESSAGES; i++) {
            if (rank == 0) MPI_Isend(data[i], BYTES, MPI_BYTE, 1, 0, MPI_COMM_WORLD, &requests[i]);
            if (rank == 1) MPI_Irecv(data[i], BYTES, MPI_BYTE, 0, 0, MPI_COMM_WORLD, &requests[i]);
        }
        MPI_Allreduce(MPI_IN_PLACE, values, 1 << 21, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        for (int i = 0; i < MESSAGES; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    }
    return MPI_Finalize();
}"""


@on_each_mpi
def test_a_vote_that_is_queued_behind_many_sends_arrives(tmp_path, mpi):
    program = mpi.compile(written(tmp_path, FLOOD), tmp_path / "flood")
    done = finish(*mpi.mpirun(2), RINGD, "run", "--replace-backend", "--", program, **VARIABLES)
    assert done.returncode == 0 and "ringd carries" in done.stderr, done.stderr


def with_mistake(tmp_path, stock, mpi, case, *flags):
    return Background(tmp_path, *mpi.mpirun(), RINGD, "run", *flags, "--", stock(mpi, "mpi_faults"), case, **VARIABLES)


SUM = r"MPI_Allreduce of \d+ float64 \(MPI_SUM\)"


@on_each_mpi
@pytest.mark.parametrize(
    ("case", "flag", "odd", "usual"),
    [
        # MPI itself meets the first, and does not notice the last.
        ("count", "--watch", r"MPI_Allreduce of 600 float64 \(MPI_SUM\)", "MPI_Allreduce of 300"),
        ("large", "--replace-backend", r"MPI_Allreduce of 1048576 float64 \(MPI_SUM\)", "MPI_Allreduce of 300"),
        ("finalize", "--watch", "MPI_Finalize", SUM),
        ("op", "--watch", r"MPI_Allreduce of 4 float64 \(MPI_MAX\)", SUM),
        pytest.param("kind", "--watch", "MPI_Barrier", SUM, marks=pytest.mark.long),
    ],
)
def test_a_mismatch_is_named_with_both_sides(tmp_path, stock, mpi, case, flag, odd, usual):
    with with_mistake(tmp_path, stock, mpi, case, flag) as job:
        line = job.wait_for(lambda: re.search(r".*mismatch: .*\n", job.log()))[0]
        job.wait_for(job.has_failed)
    assert ("#1 on a communicator of ranks 1-2" if case == "op" else "#22 on MPI_COMM_WORLD") in line
    assert re.search(rf"ranks? [02][\d,]* \(\S+\) called {usual}", line), line
    found = re.search(rf"rank 1 \(\S+\) called {odd} from mpi_faults\S*\+(0x\w+)", line)
    assert found, line
    number = int(run("addr2line", "-e", stock(mpi, "mpi_faults"), found[1]).split(":")[1].split()[0])
    assert odd.split()[0] in (STOCK / "mpi_faults.c").read_text().splitlines()[number - 1]


@pytest.mark.long
@on_each_mpi
@pytest.mark.parametrize("way", ["dup", "idup", "shared", "create", "group", "cartesian", "graph", "inter", "merged"])
def test_every_kind_of_communicator_is_compared(tmp_path, stock, mpi, way):
    with Background(tmp_path, *mpi.mpirun(), RINGD, "run", "--watch", "--", stock(mpi, "mpi_communicators"), way, **VARIABLES) as job:
        line = job.wait_for(lambda: re.search(r".*#2 on a communicator of ranks 0-2 mismatch: .*\n", job.log()))[0]
        job.wait_for(job.has_failed)
    assert re.search(r"rank 1 \(\S+\) called MPI_Barrier", line) and "called MPI_Allreduce" in line


def test_a_receiver_with_room_to_spare_gets_a_warning(tmp_path, stock):
    program = stock(OPEN_MPI, "mpi_faults")
    done = finish(*OPEN_MPI.mpirun(2), RINGD, "run", "--watch", "--", program, "size", **VARIABLES)
    assert done.returncode == 0 and done.stderr.count("level=WARN") == 1, done.stderr
    assert re.search("called MPI_Bcast of 24 bytes .* called MPI_Bcast of 800 bytes .* lets the job go on", done.stderr)


@on_each_mpi
def test_a_hang_names_the_rank_at_the_end_of_the_waits(tmp_path, stock, mpi):
    with with_mistake(tmp_path, stock, mpi, "chain", "--watch", "--dead-after", "3s", "--report", "report.json") as job:
        job.wait_for(lambda: job.culprits() == [(2, "in no call")])
        receive = r"rank 1 waited \S+ in MPI_Recv with tag 7 on a communicator of ranks 1-2 for rank 2"
        barrier = r"rank 0 waited \S+ in MPI_Barrier #22 on MPI_COMM_WORLD for ranks 1-2 .*culprit: rank 2 "
        job.wait_for(lambda: re.search(receive, job.log()) and re.search(barrier, job.log()))
        (tmp_path / "go").touch()
        assert job.end() == 0, job.log()
    assert json.loads((tmp_path / "report.json").read_text())


def test_a_deadlock_of_sends_is_named(tmp_path, stock):
    with with_mistake(tmp_path, stock, OPEN_MPI, "deadlock", "--watch") as job:
        wanted = [(rank, f"waiting in MPI_Ssend with tag 4 on MPI_COMM_WORLD for rank {3 - rank}") for rank in (1, 2)]
        job.wait_for(lambda: job.culprits() == wanted)


def test_a_job_outlives_its_daemon(tmp_path, stock):
    with with_mistake(tmp_path, stock, OPEN_MPI, "unwatched", "--replace-backend") as job:
        job.wait_for((tmp_path / "ready").exists)
        os.kill(job.wait_for(job.status)["daemon"]["pid"], signal.SIGKILL)
        job.wait_for(lambda: job.log().count("ringd no longer watches") == 3)
        (tmp_path / "go").touch()
        assert job.end() == 0 and job.log().count("sum 3") == 3, job.log()


def test_a_killed_rank_ends_a_job_that_srun_would_leave_hanging(cluster):
    folder = cluster.folder()
    program = OPEN_MPI.compile(STOCK / "mpi_faults.c", folder / "program")
    log = cluster.on("head", "sh", "-c", f"! timeout 100 srun -N3 -K0 --wait=0 --mpi=pmix ringd run --watch -- {program} killed 2>&1")
    assert "rank 1 (node02) was killed by signal 9" in log and "Job step aborted" not in log, log


MAKE_BELIEVE = """int MPI_Init(int *argc, char ***argv) { return 0; }
int MPI_Finalize(void) { return 0; }
int MPI_Barrier(int comm) { return 40 + comm; }
int PMPI_Get_library_version(char *text, int *length) { return __builtin_strcpy(text, "Other MPI 1.0\\n\\033[2J"), 0; }
int solve(void) { return MPI_Init(0, 0) + MPI_Barrier(2) + MPI_Finalize(); }"""


def test_an_unknown_mpi_is_left_alone(tmp_path):
    run("cc", "-shared", "-fPIC", "-o", tmp_path / "libmpi.so", written(tmp_path, MAKE_BELIEVE))
    script = "import ctypes; print(ctypes.CDLL('./libmpi.so').solve(), 'libringd.so' in open('/proc/self/maps').read(), end=';')"
    done = finish(RINGD, "run", "-n", "2", "--replace-backend", "--", python_with_jax(), "-c", script, cwd=tmp_path)
    assert done.stdout == "42 False;" * 2
    assert done.stderr == "ringd: this job's MPI is left alone, since ringd does not know it: Other MPI 1.0\n"


def test_a_library_keeps_its_own_mpi_beside_the_real_one(tmp_path):
    run("cc", "-shared", "-fPIC", "-o", tmp_path / "libserial.so", written(tmp_path, MAKE_BELIEVE))
    script = """import ctypes
serial = ctypes.CDLL('./libserial.so')
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
print(serial.solve(), MPI.COMM_WORLD.allgather(1), end=';')"""
    command = [*OPEN_MPI.mpirun(2), RINGD, "run", "--watch", "--", python_with_jax(), "-c", script]
    assert run(*command, cwd=tmp_path, MPI4PY_LIBMPI=OPEN_MPI.library(), **VARIABLES) == "42 [1, 1];" * 2


WIDE = """#include <mpi.h>
#include <stdio.h>
/* As in mpi4py, for an MPI that may lack the function. */
int MPI_Allgatherv_c(const void *, long, MPI_Datatype, void *, const long *, const long *, MPI_Datatype, MPI_Comm) __attribute__((weak));
int main(void) {
    int rank, all[3] = {0};
    MPI_Init(0, 0), MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Allgatherv_c((int[]){5 + rank, 7}, 1 + rank, MPI_INT, all, (long[]){1, 2}, (long[]){2, 0}, MPI_INT, MPI_COMM_WORLD);
    printf("%d %d %d;", all[0], all[1], all[2]);
    return MPI_Finalize();
}"""


def test_64_bit_counts_work_on_an_mpi_without_them_and_under_a_sanitizer(tmp_path):
    program = OPEN_MPI.compile(written(tmp_path, WIDE), tmp_path / "wide", "-fsanitize=address")
    assert run(*OPEN_MPI.mpirun(2), RINGD, "run", "--watch", "--", program, ASAN_OPTIONS="detect_leaks=0", **VARIABLES) == "6 7 5;" * 2


FORTRAN = """subroutine total() bind(c)
    use mpi
    integer :: status
    real, save :: values(2000000) = 1
    call MPI_Allreduce(MPI_IN_PLACE, values, 2000000, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, status)
end"""
BILINGUAL = """#include <mpi.h>
static float values[2000000];
void total(void);
int main(void) {
    int rank;
    MPI_Init(0, 0), MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    rank ? total() : (void)MPI_Allreduce(MPI_IN_PLACE, values, 2000000, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize() || values[9] != !rank;
}"""


def test_ranks_may_make_one_call_from_two_languages(tmp_path):
    need_tools("gfortran")
    sources = written(tmp_path, BILINGUAL), written(tmp_path, FORTRAN, "total.f90")
    run(OPEN_MPI.tool("mpifort"), "-o", tmp_path / "both", *sources)
    done = finish(*OPEN_MPI.mpirun(2), RINGD, "run", "--replace-backend", "--", tmp_path / "both", **VARIABLES)
    assert done.returncode == 0 and "may have missed a call from Fortran" in done.stderr, done.stderr


LATE = """import ctypes, numpy
from mpi4py import MPI
world, values = MPI.COMM_WORLD, numpy.ones(2000000, "float32")
ctypes.CDLL("./libtotal.so").total() if world.rank == 1 else world.Allreduce(MPI.IN_PLACE, values)
world.Barrier()
world.allgather(0)"""


def test_a_call_from_fortran_that_is_loaded_late_ends_no_job(tmp_path):
    need_tools("gfortran")
    run(OPEN_MPI.tool("mpifort"), "-shared", "-fPIC", "-o", tmp_path / "libtotal.so", written(tmp_path, FORTRAN, "total.f90"))
    command = [*OPEN_MPI.mpirun(), RINGD, "run", "--watch", "--", python_with_jax(), "-c", LATE]
    done = finish(*command, cwd=tmp_path, MPI4PY_LIBMPI=OPEN_MPI.library(), **VARIABLES)
    assert done.returncode == 0 and "may have missed a call from Fortran" in done.stderr, done.stderr


@pytest.mark.parametrize("case", ["early", "late", "profiler", "urgent"])
def test_a_signal_handler_need_not_know_of_go(stock, case):
    done = finish(*OPEN_MPI.mpirun(2), RINGD, "run", "--replace-backend", "--", stock(OPEN_MPI, "mpi_signals"), case, **VARIABLES)
    assert done.returncode == 0 and "ringd carries" in done.stderr, done.stderr


@pytest.mark.parametrize("layer", ["mpi", "jax"])
def test_a_layer_asks_for_no_version_of_glibc(layer):
    assert "GLIBC_" not in run("objdump", "-p", ROOT / f"bin/libringd-{layer}.so")


def test_a_wrapper_outside_mpirun_is_told_its_place(stock):
    done = finish(RINGD, "run", "--watch", "--", *OPEN_MPI.mpirun(2), stock(OPEN_MPI, "mpi_faults"), "none", **VARIABLES)
    assert done.returncode == 0 and done.stderr.count("ringd run must come after the launcher") == 1, done.stderr


def test_torch_and_mpi_share_a_process(tmp_path):
    source = """#include <mpi.h>
int start(void) { return MPI_Init(0, 0) + MPI_Barrier(MPI_COMM_WORLD); }
int end(void) { return MPI_Finalize(); }"""
    library = OPEN_MPI.compile(written(tmp_path, source), tmp_path / "libmpi4.so", "-shared", "-fPIC")
    script = f"""import ctypes, torch, torch.distributed as dist
mpi = ctypes.CDLL('{library}')
assert mpi.start() == 0
dist.init_process_group("gloo")
dist.all_reduce(one := torch.ones(1))
print(one.item(), mpi.end(), end=";")"""
    done = finish(*OPEN_MPI.mpirun(2), RINGD, "run", "--watch", "--replace-backend", "--", sys.executable, "-c", script, **VARIABLES)
    assert done.stdout == "2.0 0;" * 2 and done.stderr.count("ringd carries") == 2 and "WARN" not in done.stderr, done.stderr
