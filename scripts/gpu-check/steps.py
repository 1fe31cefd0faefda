"""Runs the commands of a check, each with a log and a share of the time."""

import os
import signal
import subprocess
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
LIB = HERE / "ringd" / "lib"
RINGD = str(LIB / "ringd")
LAUNCHER_PREFIXES = ("RINGD_", "SLURM_", "OMPI_", "PMI", "MASTER_", "TORCHELASTIC_", "RANK", "WORLD_SIZE", "LOCAL_")


class Steps:
    def __init__(self, logs: Path, budget: float) -> None:
        self.logs, self.budget, self.failed = logs, budget, False
        # The exit code of the newest command.
        self.code = 0
        self.deadline = time.monotonic() + budget

    def run(
        self, name: str, command: list[str], share: float, expect: str = "", variables: dict[str, str] | None = None, may_fail: bool = False
    ) -> str:
        """Gives a command at most a share of the whole time, so that one that hangs leaves some for the others."""
        kept = {key: value for key, value in os.environ.items() if not key.startswith(LAUNCHER_PREFIXES)}
        fixed = {"RINGD_BINARY": RINGD, "RINGD_INTERFACE": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        log, started = self.logs / f"{name.replace(', ', '-').replace(' ', '-')}.log", time.monotonic()
        with log.open("w") as output:
            process = subprocess.Popen(command, env=kept | fixed | (variables or {}), stdout=output, stderr=output, start_new_session=True)
        try:
            code = process.wait(max(min(share * self.budget, self.deadline - started), 0))
            problem = f"exit code {code}" if code and not may_fail else ""
        except subprocess.TimeoutExpired:
            problem = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        self.code, text = process.returncode, log.read_text(errors="replace")
        if not problem and expect not in text:
            problem = f"no {expect!r} in the log"
        print(f"{'FAIL' if problem else 'ok':4} {name:36} {time.monotonic() - started:5.1f} s  {problem}", flush=True)
        if problem:
            self.failed = True
            print("".join(f"     {line}\n" for line in text.splitlines()[-25:]), end="", flush=True)
        return text
