"""Checks and times ringd on this machine's GPUs, then times it on its cores. The exit code says whether the results were right."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import layouts
from steps import HERE, LIB, RINGD, Steps

BUDGET_SECONDS = 480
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
        print("The ranks took turns on one GPU, which says little about the peer path's speed.")


def check_gpus(steps: Steps, rehearse: bool) -> None:
    gpus = count_gpus()
    if not gpus and not rehearse:
        sys.exit("PyTorch sees no GPU. Check nvidia-smi, CUDA_VISIBLE_DEVICES and this PyTorch's build; --cpu needs no GPU")
    ranks, device = min(max(gpus, 2), 8), "cpu" if rehearse else "cuda"

    def job(name: str, task: str, path: str, *, nodes: int = 1, backend: str = "ringd") -> str:
        launch = [RINGD, "run", "-n", str(max(ranks, 2 * nodes)), "--nodes", str(nodes), "--"]
        taken = f"path={path}" if device == "cuda" and backend == "ringd" else ""
        settings = {"RINGD_GPU_PATH": path, "RINGD_LOG_LEVEL": "info", "RINGD_TIMEOUT": "60s", "OMP_NUM_THREADS": "1"}
        return steps.run(name, [*launch, sys.executable, str(HERE / "rank.py"), task, device, backend, path], 0.2, taken, **settings)

    tests = ["-test.v", *(["-test.skip", "Beyond32Bits"] if rehearse else [])]
    steps.run("driver and kernels", [str(LIB / "gpu.test"), *tests], 0.25, "--- PASS", RINGD_TEST_GPU="real")
    job("torch, staged", "train", "staged")
    job("torch, peer", "train", "peer")
    times: Times = {}
    for path in ("staged", "peer"):
        for line in job(f"timing, {path}", "time", path).splitlines():
            if line.startswith("TIME "):
                name, size, microseconds = json.loads(line.removeprefix("TIME "))
                times.setdefault(name, {})[size] = microseconds
    job("torch, peer, two nodes", "train", "peer", nodes=2)
    if gpus > 1 or rehearse:
        job("torch, mixed backends", "train", "staged", backend="cpu:gloo,cuda:ringd" if rehearse else "cpu:ringd,cuda:nccl")
    steps.run("collectives and faults", [str(LIB / "device.test"), *tests], 0.4, "--- PASS", RINGD_TEST_GPU="real")
    report(times, ranks, gpus)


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
