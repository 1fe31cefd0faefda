"""The wheel, built as pip builds it from a git URL, and used outside the checkout."""

import os
import platform
import re
import shutil
import sys
import sysconfig
import zipfile

import pytest

from guests import python_with_jax
from ranks import ROOT, run
from test_jax import START

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    run("sh", "-ec", "git init -q; git add .; git -c user.name=test -c user.email=test@localhost commit -qm test", cwd=source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-cache-dir", f"git+file://{source}", cwd=folder, limit=800)
    shutil.rmtree(source)
    (built,) = folder.glob("*.whl")
    return built


def test_the_wheel_is_typed_and_fits_any_python(wheel):
    assert wheel.name.endswith(f"-py3-none-manylinux_2_28_{platform.machine()}.whl")
    assert {"ringd/py.typed", "jax_plugins/ringd_cpu/__init__.py"} <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.parametrize("name", ["libringd.so.1", "ringd"])
def test_the_wheel_needs_only_glibc_2_28(wheel, name, tmp_path):
    path = zipfile.ZipFile(wheel).extract(f"ringd/lib/{name}", tmp_path)
    headers = run("objdump", "-p", path)
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", headers)) <= 28
    assert all(
        re.match(r"(libc|libm|libdl|libpthread|libresolv)\.so|ld-linux", needed) for needed in re.findall(r"NEEDED\s+(\S+)", headers)
    )
    assert "-tags=cuda" in run("go", "version", "-m", path)
    if name != "ringd":
        assert all(symbol.startswith("ringd_") for symbol in re.findall(r" [B-Z] (\S+)", run("nm", "-D", "--defined-only", path)))


def test_the_installed_wheel_works(wheel, tmp_path):
    venv = tmp_path / "a venv"
    python = venv / "bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # This lends torch and NumPy. Python reads no further .pth files there, so the checkout stays out of sight.
    (next(venv.glob("lib/*/site-packages")) / "lent.pth").write_text(sysconfig.get_path("purelib"))
    bare = {"cwd": tmp_path, "PATH": os.defpath, "PYTHONPATH": ""}
    summed = "import ringd, numpy, os; os.write(1, b'%d' % ringd.connect().all_reduce(numpy.ones(1)).item())"
    assert run(venv / "bin/ringd", "run", "-n", "2", "--", python, "-c", summed, **bare) == "22"
    unwrapped = """
import sys, torch.distributed as dist
assert "libringd" not in open("/proc/self/maps").read()
dist.init_process_group("ringd")
dist.barrier()
print(sys.modules["ringd"].__file__)
"""
    assert run(python, "-c", unwrapped, **bare).startswith(str(venv))

    # Another Python lacks the package, as with an archive. JAX's way in leads through the layer for MPI.
    script = START + "print(total(4, 'float16'), end=';')"
    wrapper = [venv / "bin/ringd", "run", "-n", "2", "--replace-backend", "--"]
    assert run(*wrapper, python_with_jax(), "-c", script, **bare) == "2.0;2.0;"
