"""Times what the findings and the report cost a DDP step. That is less than steps differ by, so each part is timed by itself."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from hosts import RINGD
from torch_race import print_figure
from torch_steps import ddp, training_step

STEPS = 256


class Stopwatch:
    """Its hooks stand before and after ringd's."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def start(self, *_: object) -> None:
        self.seconds -= time.perf_counter()

    def stop(self, *_: object) -> None:
        self.seconds += time.perf_counter()


def processor_seconds(pid: int) -> float:
    return sum(int(thread.read_text().split()[0]) for thread in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def main(folder: str) -> None:
    torch.set_num_threads(1)
    os.environ["RINGD_REPORT"] = f"{folder}/report.html"
    hook = Stopwatch()
    register_optimizer_step_post_hook(hook.start)
    dist.init_process_group("ringd")
    register_optimizer_step_post_hook(hook.stop)
    step = training_step(ddp, dist.distributed_c10d._get_default_group())
    daemon = json.loads(subprocess.check_output([RINGD, "status", "--json", "--here"]))["jobs"][0]["daemon"]["pid"]
    began, used = time.perf_counter(), processor_seconds(daemon)
    for _ in range(STEPS):
        step()
    seconds, used = time.perf_counter() - began, processor_seconds(daemon) - used
    figures = {
        "A step (ms)": 1000 * seconds / STEPS,
        "The optimizer's hook (% of a step)": 100 * hook.seconds / seconds,
        "All that the first daemon does (% of a core)": 100 * used / seconds,
    }
    for name, value in figures.items() if dist.get_rank() == 0 else ():
        print_figure(name, 0, value)
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
