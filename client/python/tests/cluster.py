"""scripts/testcluster, with the hosts head and node01 to node03."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ranks import ROOT, clean_environment

SCRIPT = ROOT / "scripts/testcluster"


def missing(what):
    if os.environ.get("RINGD_TEST_ALL") == "1":
        pytest.fail(f"needs {what}, and RINGD_TEST_ALL=1 forbids skipping")
    pytest.skip(f"needs {what}")


def need_tools(*names):
    for name in names:
        if not shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin:/sbin"):
            missing(name)


class Cluster:
    def __init__(self, root, variables):
        self.root = root
        self.environment = clean_environment(
            TC_DIR=str(root / "tc"),
            TC_SHARE=":".join(map(str, [root, ROOT, sys.prefix, sys.base_prefix])),
            # The job's secret file belongs here, not in the home of whoever runs the tests.
            HOME=str(root),
            PATH=f"{ROOT / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
            # Taichi would otherwise ask its makers' server for news.
            TI_SKIP_VERSION_CHECK="ON",
            **variables,
        )
        del self.environment["RINGD_INTERFACE"]

    def folder(self):
        """Makes a folder that all hosts see."""
        return Path(tempfile.mkdtemp(dir=self.root))

    def control(self, *arguments, cwd=None, timeout=240):
        """Runs the script, which must succeed, and returns its output."""
        # Not pipes: what a failed job leaves behind would hold them open.
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            command = list(map(str, [SCRIPT, *arguments]))
            try:
                code = subprocess.call(
                    command, env=self.environment, cwd=cwd, stdin=subprocess.DEVNULL, stdout=out, stderr=errors, timeout=timeout
                )
            except subprocess.TimeoutExpired:
                code = "none in time"
            out.seek(0)
            errors.seek(0)
            assert code == 0, f"{command}: exit code {code}\n{out.read()}{errors.read()}"
            return out.read()

    def on(self, host, *command, **options):
        return self.control("exec", host, *command, **options)


@contextlib.contextmanager
def running_cluster(**variables):
    if os.geteuid() != 0:
        missing("root, for the test cluster")
    need_tools("slurmctld", "slurmd", "srun", "munged", "ip", "nft")
    if subprocess.run(["unshare", "-p", "-f", "-m", "-n", "true"], capture_output=True).returncode:
        missing("the right to create namespaces")
    with tempfile.TemporaryDirectory(prefix="ringd-", dir="/tmp") as root:
        cluster = Cluster(Path(root), variables)
        # Takes the cluster down when its input closes, which also happens if this process is killed.
        keeper = ["sh", "-c", 'read -r _; exec "$0" down', SCRIPT]
        with subprocess.Popen(keeper, env=cluster.environment, stdin=subprocess.PIPE, start_new_session=True):
            cluster.control("up", 3)
            yield cluster
