"""ringd and its peers: how each is installed, and launched at its fair best."""

import functools
import json
import os
import re
import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from hosts import BUILD, CORES, RINGD, ROOT, Hosts, RunError, placed, ranks_per_node, run, say

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ringd"
PEERS = ("ompi4", "ompi5", "mpich5", "intel", "oneccl", "gloo")
INTEL = CACHE / "intel"


@dataclass(frozen=True)
class Call:
    collective: str = "all-reduce"
    # How long all ranks sleep before each.
    idle_ms: int = 0


@dataclass(frozen=True)
class Contender(ABC):
    name: str

    @abstractmethod
    def command(self, hosts: Hosts, layout: str, sizes: list[int], call: Call) -> list[str] | None:
        """Returns None where this contender does not take part."""

    def measure(self, hosts: Hosts, layout: str, sizes: list[int], call: Call) -> list[float]:
        """Returns the microseconds per call at each size, or nothing."""
        command = self.command(hosts, layout, sizes, call)
        if command is None:
            return []
        output = run(hosts.on("head", command), hosts.env)
        times = [float(json.loads(line)["time_us"]) for line in output.splitlines() if line.startswith("{")]
        if len(times) != len(sizes):
            raise RunError(f"{self.name} printed {len(times)} results for {len(sizes)} sizes:\n{output[-2000:]}")
        return times


@dataclass(frozen=True)
class Ringd(Contender):
    flags: tuple[str, ...] = ()

    def command(self, hosts: Hosts, layout: str, sizes: list[int], call: Call) -> list[str] | None:
        bench = [RINGD, "bench", "--json", "--sizes", ",".join(map(str, sizes)), f"--idle={call.idle_ms}ms", *self.flags]
        bench += ["--collective", call.collective]
        return [*hosts.ringd_run(layout), *bench]


@dataclass(frozen=True)
class Mpi(Contender):
    mpirun: str
    program: str
    is_hydra: bool = False
    # Open MPI 5's hierarchical collectives are twice as fast or twice as slow, by layout and link.
    without_han: bool = False

    def command(self, hosts: Hosts, layout: str, sizes: list[int], call: Call) -> list[str] | None:
        nodes = ranks_per_node(layout)
        crowded = sum(nodes) > CORES
        if (self.is_hydra and crowded) or (self.without_han and len(nodes) == 1):
            return None
        flags = ["-hosts", hosts.slots(layout)]
        if not self.is_hydra:
            flags = ["-H", hosts.slots(layout), "--mca", "mpi_yield_when_idle", str(int(crowded))]
        if self.without_han:
            flags += ["--mca", "coll", "^han"]
        return [self.mpirun, "--bind-to", "none", *flags, *mpi_ranks(self.program, layout, sizes, call)]


def mpi_ranks(program: str, layout: str, sizes: list[int], call: Call) -> list[str]:
    return ["-n", str(sum(ranks_per_node(layout))), *placed(layout), program, call.collective, str(call.idle_ms), *map(str, sizes)]


@dataclass(frozen=True)
class Intel(Contender):
    program: str
    is_oneccl: bool = False

    def command(self, hosts: Hosts, layout: str, sizes: list[int], call: Call) -> list[str] | None:
        nodes = ranks_per_node(layout)
        if len(set(nodes)) > 1 or (self.is_oneccl and call.collective != "all-reduce"):
            return None
        variables = [f"I_MPI_ROOT={INTEL}", f"CCL_ROOT={INTEL}", f"LD_LIBRARY_PATH={INTEL}/lib", f"FI_PROVIDER_PATH={INTEL}/lib"]
        variables += ["FI_PROVIDER=tcp", "I_MPI_PIN=0"]
        if sum(nodes) * (2 if self.is_oneccl else 1) > CORES:  # oneCCL adds a thread to each rank
            variables += ["I_MPI_THREAD_YIELD=2", "I_MPI_SPIN_COUNT=1", "CCL_YIELD=sched_yield", "CCL_SPIN_COUNT=1"]
        launcher = [str(INTEL / "bin" / "mpiexec.hydra"), "-bootstrap", "ssh", "-ppn", str(nodes[0])]
        launcher += ["-hosts", re.sub(r":\d+", "", hosts.slots(layout))]
        return ["env", *variables, *launcher, *mpi_ranks(self.program, layout, sizes, call)]


@dataclass(frozen=True)
class Gloo(Contender):
    python: str

    def command(self, hosts: Hosts, layout: str, sizes: list[int], call: Call) -> list[str] | None:
        # The wrapper only supplies RANK and MASTER_ADDR.
        return None if call != Call() else [*hosts.ringd_run(layout), self.python, str(HERE / "gloobench.py"), *map(str, sizes)]


def compile_mpibench(peer: str, mpicc: str) -> str:
    program = str(BUILD / f"mpibench-{peer}")
    # conda-forge's MPICH leaves out the path to its own library.
    command = [mpicc, "-O2", "-o", program, str(HERE / "mpibench.c"), f"-Wl,-rpath,{CACHE / peer / 'lib'}"]
    run(command, os.environ | {"OMPI_CC": "cc", "MPICH_CC": "cc"})
    return program


@functools.cache
def python_with_ringd() -> str:
    run(["make", "-C", str(ROOT), "venv", "lib"])
    return str(CACHE / "venv" / "bin" / "python")


def install_intel(peer: str) -> tuple[list[Contender], str]:
    run([str(ROOT / "scripts" / "fetch-tool"), "intel"])
    is_oneccl, program = peer == "oneccl", str(BUILD / f"mpibench-{peer}")
    compiler, libraries = (["c++", "-xc++", "-DONECCL"], ["-l:libccl.so.1", "-lintlc"]) if is_oneccl else (["cc"], [])
    paths = [f"-I{INTEL}/include", f"-L{INTEL}/lib", f"-Wl,-rpath,{INTEL}/lib"]
    run([*compiler, "-O2", *paths, "-o", program, str(HERE / "mpibench.c"), *libraries, "-lmpi"])
    name, package = ("oneCCL", "oneccl_cpu") if is_oneccl else ("Intel MPI", "impi_rt")
    version = next(INTEL.glob(f"lib/python*/site-packages/{package}-*")).name.removesuffix(".dist-info").rpartition("-")[2]
    return [Intel(name, program, is_oneccl)], f"{name} {version}"


def install(peer: str) -> tuple[list[Contender], str]:
    """Returns a peer's variants and its version."""
    if peer == "gloo":
        python = python_with_ringd()
        version = run([python, "-c", "import importlib.metadata as m; print(m.version('torch'))"])
        return [Gloo("Gloo", python)], f"Gloo of torch {version.strip()}"
    if peer in ("intel", "oneccl"):
        return install_intel(peer)
    if peer == "ompi4":
        if not (shutil.which("mpirun.openmpi") and shutil.which("mpicc.openmpi")):
            run(["apt-get", "update"])
            run(["apt-get", "install", "-y", "--no-install-recommends", "openmpi-bin", "libopenmpi-dev"])
        mpirun, mpicc = "mpirun.openmpi", "mpicc.openmpi"
    else:
        run([str(ROOT / "scripts" / "fetch-tool"), peer])
        mpirun, mpicc = (str(CACHE / peer / "bin" / tool) for tool in ("mpirun", "mpicc"))
    version = next(word for word in run([mpirun, "--version"]).split() if word[0].isdigit())
    family = "MPICH" if peer == "mpich5" else "Open MPI"
    name, program = f"{family} {version.split('.')[0]}", compile_mpibench(peer, mpicc)
    variants: list[Contender] = [Mpi(name, mpirun, program, is_hydra=peer == "mpich5")]
    if peer == "ompi5":
        variants.append(Mpi(f"{name} ^han", mpirun, program, without_han=True))
    return variants, f"{family} {version}"


def install_all(peers: list[str]) -> tuple[list[Contender], list[str]]:
    contenders, versions = [], []
    for peer in peers:
        try:
            variants, version = install(peer)
        except RunError as error:
            say(f"skipped {peer}, which could not be installed: {error}")
            continue
        contenders += variants
        versions.append(version)
    return contenders, versions
