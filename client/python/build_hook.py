"""Builds the library and the ringd program into the wheel. GOARCH chooses another architecture."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


class BuildHook(BuildHookInterface[Any]):
    folder = ""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return  # it uses what `make lib` builds
        if sys.platform != "linux":
            raise RuntimeError(f"ringd runs on Linux, not on {sys.platform}")
        if shutil.which("go") is None:
            raise RuntimeError("building ringd needs the go command on PATH; or install a wheel that was built elsewhere")
        import ziglang  # type: ignore[import-untyped]

        self.folder = tempfile.mkdtemp(prefix="ringd-wheel-")
        environment = {
            **os.environ,
            "ZIG": str(Path(ziglang.__file__).with_name("zig")),
            "GO_LDFLAGS": f"-s -w -X main.version={self.metadata.version}",
            # With no paths or commit in the build, Go's cache also serves pip's temporary copies.
            "GOFLAGS": f"{os.environ.get('GOFLAGS', '')} -trimpath -buildvcs=false",
        }
        subprocess.run(["sh", Path(self.root, "client/c/build"), self.folder, "ringd"], env=environment, check=True)
        architecture = subprocess.check_output(["go", "env", "GOARCH"], cwd=self.root, text=True).strip()
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-manylinux_2_28_{MACHINES[architecture]}"
        for name in os.listdir(self.folder):
            build_data["force_include"][os.path.join(self.folder, name)] = f"ringd/lib/{name}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if self.folder:
            shutil.rmtree(self.folder)
