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
class Contender(ABC):
    name: str

    @abstractmethod
    def command(self, hosts: Hosts, layout: str, sizes: list[int]) -> list[str] | None:
        """Returns None where this contender does not take part."""

    def measure(self, hosts: Hosts, layout: str, sizes: list[int]) -> list[float]:
        """Returns the microseconds per call at each size, or nothing."""
        command = self.command(hosts, layout, sizes)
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

    def command(self, hosts: Hosts, layout: str, sizes: list[int]) -> list[str] | None:
        return [*hosts.ringd_run(layout), RINGD, "bench", "--json", "--sizes", ",".join(map(str, sizes)), *self.flags]


@dataclass(frozen=True)
class Mpi(Contender):
    # These are mpibench.c and calls.c, as built against it. oneCCL has only the first.
    program: str
    calls: str | None

    @abstractmethod
    def launcher(self, hosts: Hosts, layout: str) -> list[str] | None:
        """Returns None where this MPI does not take part."""

    def launch(self, hosts: Hosts, layout: str, command: list[str]) -> list[str] | None:
        launcher = self.launcher(hosts, layout)
        return launcher and [*launcher, "-n", str(sum(ranks_per_node(layout))), *placed(layout), *command]

    def command(self, hosts: Hosts, layout: str, sizes: list[int]) -> list[str] | None:
        return self.launch(hosts, layout, [self.program, *map(str, sizes)])


@dataclass(frozen=True)
class OpenSourceMpi(Mpi):
    mpirun: str
    is_hydra: bool = False
    # Open MPI 5's hierarchical collectives are twice as fast or twice as slow, by layout and link.
    without_han: bool = False

    def launcher(self, hosts: Hosts, layout: str) -> list[str] | None:
        nodes = ranks_per_node(layout)
        crowded = sum(nodes) > CORES
        if (self.is_hydra and crowded) or (self.without_han and len(nodes) == 1):
            return None
        flags = ["-hosts", hosts.slots(layout)]
        if not self.is_hydra:
            flags = ["-H", hosts.slots(layout), "--mca", "mpi_yield_when_idle", str(int(crowded))]
        if self.without_han:
            flags += ["--mca", "coll", "^han"]
        return [self.mpirun, "--bind-to", "none", *flags]


@dataclass(frozen=True)
class Intel(Mpi):
    is_oneccl: bool = False

    def launcher(self, hosts: Hosts, layout: str) -> list[str] | None:
        nodes = ranks_per_node(layout)
        if len(set(nodes)) > 1:
            return None
        variables = [f"I_MPI_ROOT={INTEL}", f"CCL_ROOT={INTEL}", f"LD_LIBRARY_PATH={INTEL}/lib", f"FI_PROVIDER_PATH={INTEL}/lib"]
        variables += ["FI_PROVIDER=tcp", "I_MPI_PIN=0"]
        if sum(nodes) * (2 if self.is_oneccl else 1) > CORES:  # oneCCL adds a thread to each rank
            variables += ["I_MPI_THREAD_YIELD=2", "I_MPI_SPIN_COUNT=1", "CCL_YIELD=sched_yield", "CCL_SPIN_COUNT=1"]
        launcher = [str(INTEL / "bin" / "mpiexec.hydra"), "-bootstrap", "ssh", "-ppn", str(nodes[0])]
        return ["env", *variables, *launcher, "-hosts", re.sub(r":\d+", "", hosts.slots(layout))]


@dataclass(frozen=True)
class Gloo(Contender):
    python: str

    def command(self, hosts: Hosts, layout: str, sizes: list[int]) -> list[str] | None:
        # The wrapper only supplies RANK and MASTER_ADDR.
        return [*hosts.ringd_run(layout), self.python, str(HERE / "gloobench.py"), *map(str, sizes)]


@dataclass(frozen=True)
class Jax(Ringd):
    def command(self, hosts: Hosts, layout: str, sizes: list[int]) -> list[str] | None:
        *wrapper, dashes = hosts.ringd_run(layout)
        return [*wrapper, *self.flags, dashes, python_with_jax(), str(HERE / "jaxbench.py"), *map(str, sizes)]


def compile_for(peer: str, source: str, compiler: list[str], libraries: list[str]) -> str:
    program = str(BUILD / f"{source}-{peer}")
    run([*compiler, "-O2", "-o", program, str(HERE / f"{source}.c"), *libraries], os.environ | {"OMPI_CC": "cc", "MPICH_CC": "cc"})
    return program


def compile_calls(peer: str, compiler: list[str], libraries: list[str]) -> str:
    run(["make", "-C", str(ROOT), "lib"])
    return compile_for(peer, "calls", compiler, [f"-I{ROOT}/client/c", f"{ROOT}/bin/libringd.so.1", f"-Wl,-rpath,{ROOT}/bin", *libraries])


@functools.cache
def python_with_ringd() -> str:
    run(["make", "-C", str(ROOT), "venv", "lib"])
    return str(CACHE / "venv" / "bin" / "python")


@functools.cache
def python_with_jax() -> str:
    run(["make", "-C", str(ROOT), "jax-venv", "lib"])
    return str(CACHE / "jax" / "bin" / "python")


def install_intel(peer: str) -> tuple[list[Contender], str]:
    run([str(ROOT / "scripts" / "fetch-tool"), "intel"])
    is_oneccl = peer == "oneccl"
    compiler, libraries = (["c++", "-xc++", "-DONECCL"], ["-l:libccl.so.1", "-lintlc"]) if is_oneccl else (["cc"], [])
    libraries = [f"-I{INTEL}/include", f"-L{INTEL}/lib", f"-Wl,-rpath,{INTEL}/lib", *libraries, "-lmpi"]
    program, calls = compile_for(peer, "mpibench", compiler, libraries), None if is_oneccl else compile_calls(peer, compiler, libraries)
    name, package = ("oneCCL", "oneccl_cpu") if is_oneccl else ("Intel MPI", "impi_rt")
    version = next(INTEL.glob(f"lib/python*/site-packages/{package}-*")).name.removesuffix(".dist-info").rpartition("-")[2]
    return [Intel(name, program, calls, is_oneccl)], f"{name} {version}"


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
    libraries = [f"-Wl,-rpath,{CACHE / peer / 'lib'}"]  # conda-forge's MPICH leaves out the path to its own
    name, programs = (
        f"{family} {version.split('.')[0]}",
        (compile_for(peer, "mpibench", [mpicc], libraries), compile_calls(peer, [mpicc], libraries)),
    )
    variants: list[Contender] = [OpenSourceMpi(name, *programs, mpirun, is_hydra=peer == "mpich5")]
    if peer == "ompi5":
        variants.append(OpenSourceMpi(f"{name} ^han", *programs, mpirun, without_han=True))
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
