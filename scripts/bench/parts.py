"""The parts of the benchmark, and the rule by which all contenders are repeated."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import daemons
import latency
import programs
import restarts
import tables
import training
import turns
from contenders import HERE, Contender, Jax, Ringd, python_with_ringd
from hosts import BUILD, Hosts, RunError, run, say
from samples import KIB, MIB, Results, Sample, show_number

# A cell is measured only once if its calls are this long, or this many times the fastest peer's.
LONG_CALL_MICROSECONDS = 100_000
HOPELESS_FACTOR = 10


@dataclass(frozen=True)
class Timing:
    """Times an all-reduce. Each round runs every contender once, and a different one goes first."""

    name: str
    render: Callable[[Results], str]
    layouts: tuple[str, ...]
    sizes: tuple[int, ...]
    variants: tuple[Contender, ...] = (Ringd("ringd"),)
    has_peers: bool = False
    shaped: bool = False
    # Only the headline is worth all rounds.
    is_headline: bool = False

    def can_run(self, hosts: Hosts, layout: str) -> bool:
        return hosts.can_place(layout) and (hosts.clustered or not self.shaped)

    def run(self, hosts: Hosts, layout: str, peers: list[Contender], rounds: int) -> Iterator[Sample]:
        rounds = rounds if self.is_headline else (rounds + 1) // 2
        contenders = [*self.variants, *(peers if self.has_peers else [])]
        samples: list[Sample] = []
        with hosts.shaped() if self.shaped else nullcontext():
            for turn in range(rounds):
                earlier = Results(list(samples))
                first = turn % len(contenders)
                for contender in contenders[first:] + contenders[:first]:
                    sizes = [size for size in self.sizes if turn == 0 or self.repeats(earlier, layout, contender, size)]
                    fresh = self.measure(hosts, layout, contender, sizes) if sizes else []
                    samples += fresh
                    yield from fresh

    def repeats(self, earlier: Results, layout: str, contender: Contender, size: int) -> bool:
        time = earlier.cell(layout, contender.name, size)
        if time is None or time > LONG_CALL_MICROSECONDS:
            return False
        return not self.has_peers or time <= HOPELESS_FACTOR * (earlier.fastest_peer(layout, size) or time)

    def measure(self, hosts: Hosts, layout: str, contender: Contender, sizes: list[int]) -> list[Sample]:
        try:
            times = contender.measure(hosts, layout, sizes)
        except RunError as error:
            if isinstance(contender, Ringd):
                raise
            say(f"{self.name} {layout}: skipped {contender.name}, which failed: {error}")
            return []
        if times:
            say(f"{self.name} {layout} {contender.name}: {'  '.join(map(show_number, times))}")
        return [Sample(self.name, layout, contender.name, size, time) for size, time in zip(sizes, times, strict=False)]


@dataclass(frozen=True)
class TorchScript:
    """Runs a script, once for each list of arguments. Its contenders take turns inside it, and it names each series "row/contender"."""

    name: str
    render: Callable[[Results], str]
    script: str
    layouts: tuple[str, ...]
    sizes: tuple[int, ...] = ()
    shaped: bool = False
    rate: str = "1gbit"
    runs: Callable[[], Iterable[list[str]]] = lambda: [[]]

    def can_run(self, hosts: Hosts, layout: str) -> bool:
        return hosts.can_place(layout) and (hosts.clustered or not self.shaped)

    def run(self, hosts: Hosts, layout: str, peers: list[Contender], rounds: int) -> Iterator[Sample]:
        for arguments in self.runs():
            say(f"{self.name} {layout} {' '.join(arguments[:1])}")
            command = [*hosts.ringd_run(layout), python_with_ringd(), str(HERE / self.script), *map(str, self.sizes), *arguments]
            with hosts.shaped(self.rate) if self.shaped else nullcontext():
                output = run(hosts.on("head", command), hosts.env)
            for found in (json.loads(line) for line in output.splitlines() if line.startswith("{")):
                yield Sample(self.name, layout, found["series"], found["size"], found["value"])


@dataclass(frozen=True)
class Census:
    """Measures the daemons."""

    name: str
    take: Callable[[Hosts, str], dict[str, float]]
    layouts: tuple[str, ...]
    # Whether it launches with srun, and is quick enough to repeat. Otherwise its daemons talk over loopback.
    uses_srun: bool = False

    def render(self, results: Results) -> str:
        return tables.quantities(results)

    def can_run(self, hosts: Hosts, layout: str) -> bool:
        return hosts.clustered or not self.uses_srun

    def run(self, hosts: Hosts, layout: str, peers: list[Contender], rounds: int) -> Iterator[Sample]:
        for _ in range(rounds if self.uses_srun else 1):
            for quantity, value in self.take(hosts, layout).items():
                say(f"{self.name} {layout} {quantity}: {show_number(value)}")
                yield Sample(self.name, layout, quantity, 0, value)


def versus(name: str, sizes: tuple[int, ...], variants: dict[str, str], layouts: tuple[str, ...] = ("1x2", "2x2", "2x1")) -> Timing:
    contenders = tuple(Ringd(label, (flag,) if flag else ()) for label, flag in variants.items())
    return Timing(name, tables.against_first, layouts, sizes, contenders)


SIX_SIZES = (8, 4 * KIB, 64 * KIB, MIB, 25 * MIB, 256 * MIB)
SPEED_LAYOUTS = ("1x2", "1x4", "2x1", "2x1-bound", "2x1-grouped", "2x2", "2x2-grouped", "4x1")
PAIRS = ("1x2", "2x1", "2x2")
OTHER_COLLECTIVES = ("broadcast", "all-gather", "reduce-scatter", "all-to-all")
LAYER_CALLS = ("all-reduce", *OTHER_COLLECTIVES, "send")
ODD_SIZES = tuple(4 * (2**power + 1) for power in range(2, 24))

Part = Timing | TorchScript | Census | turns.Turns | latency.Slowed | latency.Crowd

PARTS: tuple[Part, ...] = (
    Timing("speed", tables.against_peers, SPEED_LAYOUTS, SIX_SIZES, has_peers=True, is_headline=True),
    Timing("shaped", tables.against_wire, ("2x2", "4x1"), (25 * MIB,), has_peers=True, shaped=True),
    turns.Turns("loop", "loop", ("all-reduce",), ("1x2",), SIX_SIZES),
    turns.Turns("idle", "idle", ("all-reduce",), PAIRS, (4 * KIB, MIB)),
    turns.Turns("collectives", "once", OTHER_COLLECTIVES, PAIRS[:2], SIX_SIZES[:5]),
    turns.Turns("mpi-layer", "loop", LAYER_CALLS, PAIRS, (8, 64 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB), ("layer", "mpi")),
    turns.Turns("mpi-layer-cost", "loop", ("all-reduce",), PAIRS, (32 * MIB, 64 * MIB, 256 * MIB), ("layer", "api")),
    Census("mpi-programs", programs.seconds, PAIRS[:2], uses_srun=True),
    Timing("jax", tables.against_peers, PAIRS[:2], SIX_SIZES[:5], (Jax("Gloo"), Jax("ringd", ("--replace-backend",))), is_headline=True),
    Timing("sweep", tables.steps, ("1x3", "3x1", "3+1+1"), ODD_SIZES),
    versus("half", (MIB, 25 * MIB), {name: f"--dtype={name}" for name in ("float32", "float16", "bfloat16")}),
    versus("async", (8, 4 * KIB), {"blocking": "", "1,000 in flight": "--async=1000"}),
    versus("shared", (MIB, 25 * MIB), {"heap": "", "shared memory": "--shared"}, ("1x4", "2x2")),
    versus("elastic", (8, MIB, 25 * MIB), {"ordinary": "", "elastic": "--min-ranks=1"}, ("1x2", "1x4", "2x2", "2x1")),
    versus("tracing", (8, 64 * KIB, MIB), {"untraced": "", "traced": f"--trace={BUILD}/trace.json"}),
    TorchScript("overhead", tables.overhead, "torch_overhead.py", ("1x2",), (8,)),
    TorchScript("torch", tables.against_gloo, "torch_collectives.py", ("1x2", "2x1", "2x2"), (8, 4 * KIB, 256 * KIB, 4 * MIB, 25 * MIB)),
    TorchScript("steps", tables.training_steps, "torch_steps.py", ("1x2", "2x1")),
    TorchScript("shaped-steps", tables.training_steps, "torch_steps.py", ("2x1",), shaped=True),
    TorchScript("models", training.exposed, "torch_models.py", ("2x1",), runs=lambda: training.model_runs(11, training.MODES[:2])),
    TorchScript("shaped-models", training.exposed, "torch_models.py", ("2x1", "4x1"), shaped=True, runs=training.model_runs),
    TorchScript("slower-models", training.exposed, "torch_models.py", ("4x1",), shaped=True, rate="500mbit", runs=training.model_runs),
    TorchScript("losses", training.last_losses, "torch_losses.py", ("4x1",), runs=training.seed_runs),
    TorchScript("watch", tables.watching, "torch_watch.py", ("1x2", "2x1")),
    TorchScript("findings", tables.quantities, "torch_findings.py", ("2x1",)),
    latency.Slowed(),
    latency.Crowd(),
    Census("startup", daemons.startup, ("3x2",), uses_srun=True),
    Census("scale", daemons.scale, ("64x1", "256x1") if (os.cpu_count() or 1) > 2 else ("64x1",)),
    Census("restarts", restarts.times, ("2x2", "3x1"), uses_srun=True),
    Census("first-step", lambda hosts, layout: restarts.first_steps(hosts, layout, python_with_ringd()), ("2x1",), uses_srun=True),
    Census("footprint", daemons.footprint, ("2x2",)),
)

# What the page shows of a part. The others are in the data file alone.
ON_THE_PAGE: dict[str, Callable[[Results], str]] = {
    "speed": tables.speedups,
    "shaped": tables.wire_in_brief,
    **dict.fromkeys(("loop", "idle", "collectives", "mpi-layer"), turns.speedups),
    "mpi-layer-cost": turns.in_brief,
    "mpi-programs": programs.side_by_side,
    "jax": tables.speedups,
    **dict.fromkeys(("half", "async", "shared", "elastic", "tracing"), tables.variants_in_brief),
    "latency": latency.in_brief,
    "crowd": latency.shares_of_wire,
    "torch": tables.gloo_in_brief,
    **dict.fromkeys(("steps", "shaped-steps"), tables.training_in_brief),
    **dict.fromkeys(("models", "shaped-models", "slower-models"), training.exposed),
    "losses": training.last_losses,
    "watch": tables.watching,
    **dict.fromkeys(("findings", "restarts", "first-step", "scale", "footprint"), tables.quantities),
}
