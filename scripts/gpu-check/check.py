"""Checks and times ringd on this machine's GPUs, then times it on its cores. The exit code says whether the results were right."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import layouts
from steps import HERE, LIB, RINGD, Steps

BUDGET_SECONDS = 510
TARGET_BYTES = 25 << 20

# Microseconds by contender and size.
Times = dict[str, dict[int, float]]


def count_gpus() -> int:
    """Asks another process, so that this one holds nothing on a GPU."""
    script = """
import torch
print("torch", torch.__version__, *(torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())), sep=" | ")
print(torch.cuda.device_count())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{sys.executable} cannot use PyTorch; set PYTHON to an interpreter that can")
    *description, count = done.stdout.splitlines()
    print(*description, flush=True)
    return int(count)


def report(times: Times, ranks: int, gpus: int) -> None:
    sizes = sorted({size for row in times.values() for size in row})
    print(f"\nAll-reduce of float32 on {ranks} ranks and {gpus} GPUs, in microseconds")
    print(f"{'bytes':>12}", *(f"{name:>12}" for name in times))
    for size in sizes:
        print(f"{size:12}", *(f"{row.get(size, float('nan')):12.0f}" for row in times.values()))
    if not gpus:
        print("These are times of CPU tensors, which say nothing about the targets.")
        return
    for fast, slow, factor in [("staged", "gloo", 2), ("peer", "staged", 1)]:
        if TARGET_BYTES in times.get(fast, {}) and TARGET_BYTES in times.get(slow, {}):
            ratio = times[slow][TARGET_BYTES] / times[fast][TARGET_BYTES]
            verdict = "met" if ratio > factor else "MISSED"
            print(f"At 25 MiB, {fast} has {ratio:.2f} times the speed of {slow}. The target is {factor}: {verdict}.")
    if gpus == 1:
        print("The ranks took turns on one GPU, which says little about the peer path's speed, and NCCL went over loopback.")


def check_gpus(steps: Steps, rehearse: bool) -> None:
    gpus = count_gpus()
    if not gpus and not rehearse:
        sys.exit("PyTorch sees no GPU. Check nvidia-smi, CUDA_VISIBLE_DEVICES and this PyTorch's build; --cpu needs no GPU")
    ranks, device = min(max(gpus, 2), 8), "cpu" if rehearse else "cuda"
    other = "gloo" if rehearse else "nccl"

    def launch(name: str, script: list[str], expect: str, nodes: int = 1, may_fail: bool = False, **variables: str) -> str:
        command = [RINGD, "run", "-n", str(max(ranks, 2 * nodes)), "--nodes", str(nodes), "--", sys.executable, str(HERE / script[0])]
        settings = {"RINGD_LOG_LEVEL": "info", "RINGD_TIMEOUT": "30s", "OMP_NUM_THREADS": "1"}
        return steps.run(name, command + script[1:], 0.12, expect, settings | variables, may_fail)

    def own(name: str, task: str, path: str, nodes: int = 1, **variables: str) -> str:
        taken = f"path={path}" if device == "cuda" else ""
        return launch(name, ["rank.py", task, device, "ringd", path], taken, nodes, False, RINGD_GPU_PATH=path, **variables)

    def stock(name: str, script: list[str], mode: str, expect: str = "", may_fail: bool = False) -> str:
        """Runs a job of the other backend, which keeps its own timeouts."""
        watch = str(int(mode == "watched"))
        return launch(f"{mode} {other}, {name}", script, expect, 1, may_fail, RINGD_WATCH=watch, RINGD_TIMEOUT="")

    def watched(name: str, task: str) -> str:
        return stock(name, ["rank.py", task, device, other, "watched"], "watched", "ringd watches")

    def beside_stock(task: str, named: str) -> None:
        """A watched job must name the fault, and fail. What stock torch makes of it is only shown."""
        for mode in "plain", "watched":
            stock(task, ["faults.py", task, device, other], mode, named if mode == "watched" else "", may_fail=True)
            steps.failed |= mode == "watched" and steps.code == 0
            print(f"     its exit code was {steps.code}", flush=True)

    def go_tests(name: str, program: str, share: float) -> None:
        skip = ["-test.skip", "Beyond32Bits"] if rehearse else []
        steps.run(name, [str(LIB / program), "-test.v", *skip], share, "--- PASS", {"RINGD_TEST_GPU": "real"})

    stock("training", ["rank.py", "train", device, other, "plain"], "plain")
    watched("training", "train")
    beside_stock("mismatch", "mismatch: rank 1")
    beside_stock("kill", "was killed by signal 9")
    stock("a free that blocks", ["faults.py", "free", device, other], "watched", "was killed by signal 9", may_fail=True)
    stock("a scope", ["faults.py", "scope", device, other], "watched", "THE SCOPE WENT ON")
    go_tests("driver and kernels", "gpu.test", 0.15)
    own("staged, training", "train", "staged")
    own("peer, training", "train", "peer")
    plain = launch(f"plain {other}, timing", ["rank.py", "time", device, other, "plain"], "TIME")
    timings = [plain, watched("timing", "time"), own("staged, timing", "time", "staged"), own("peer, timing", "time", "peer")]
    times: Times = {}
    for line in "\n".join(timings).splitlines():
        if line.startswith("TIME "):
            name, size, microseconds = json.loads(line.removeprefix("TIME "))
            times.setdefault(name, {})[size] = microseconds
    report(times, ranks, gpus)
    watched("FSDP2 and a capture", "extras")
    for path in "staged", "peer":
        own(f"{path}, FSDP2 and a capture", "extras", path, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    launch("ringd, kill", ["faults.py", "kill", device, "ringd"], "was killed by signal 9", may_fail=True)
    own("peer, two nodes", "train", "peer", nodes=2)
    launch("mixed backends", ["rank.py", "train", device, "cpu:gloo,cuda:ringd" if rehearse else "cpu:ringd,cuda:nccl", "mixed"], "")
    go_tests("collectives and faults", "device.test", 0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="only time the layouts of CPU ranks, which needs no GPU")
    parser.add_argument("--rehearse", action="store_true", help="try this script with no GPU: torch uses the CPU, and the rest any libcuda")
    parser.add_argument("--seconds", type=float, default=BUDGET_SECONDS, help="the time allowed for everything (default %(default)s)")
    parser.add_argument("--logs", type=Path, help="the folder for each step's output (default: a new temporary one)")
    options = parser.parse_args()
    steps = Steps(options.logs or Path(tempfile.mkdtemp(prefix="ringd-gpu-check-")), options.seconds)
    steps.logs.mkdir(parents=True, exist_ok=True)
    if not options.cpu:
        check_gpus(steps, options.rehearse)
    layouts.time_all(steps)
    print(f"\n{'FAILED' if steps.failed else 'PASSED'}{', as a rehearsal' if options.rehearse else ''}. The logs are in {steps.logs}")
    sys.exit(steps.failed)


if __name__ == "__main__":
    main()
