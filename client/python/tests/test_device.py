import os

import pytest
import torch

import ringd
from ranks import clean_environment, ringd_run, run, run_processes

# CUDA_VISIBLE_DEVICES, the GPUs that CUDA counts, LOCAL_RANK, the list, the device
CASES = [
    ("1,3", 2, 1, None, "cuda:1"),
    (None, 4, 1, "1,3", "cuda:3"),
    (None, 4, 2, [1, 3], "cuda:1"),
    ("GPU-8932f937-d72c-4106-c12f-20bd9faed9f6", 1, 0, None, "cuda:0"),
    ("MIG-8932f937-d72c-4106-c12f-20bd9faed9f6", 1, 3, None, "cuda:0"),
    ("", 0, 0, None, "cpu"),
    ("-1", 0, 1, None, "cpu"),
    (None, 0, 1, "1,3", "cpu"),
]


def check_mapping():
    for visible, count, local_rank, listed, wanted in CASES:
        os.environ.update(RANK=str(local_rank), WORLD_SIZE="8", LOCAL_RANK=str(local_rank), CUDA_VISIBLE_DEVICES=visible or "")
        if visible is None:
            del os.environ["CUDA_VISIBLE_DEVICES"]
        torch.cuda.device_count = lambda count=count: count
        assert ringd.device(listed) == torch.device(wanted), (visible, listed)
    torch.cuda.device_count = lambda: 2
    assert ringd.device(local_rank=0) == torch.device("cuda:0")
    with pytest.raises(ValueError, match="names GPU 3, but this process sees 2"):
        ringd.device("1,3")


def test_device_mapping():
    run_processes([(check_mapping, (), clean_environment())])


# There is no GPU to ask, so this torch counts the entries of the variable, as CUDA would.
SHOW_DEVICE = """
import os, sys, types
visible = os.environ["CUDA_VISIBLE_DEVICES"]
import ringd
count = 0 if visible in ("", "-1") else len(visible.split(","))
sys.modules["torch"] = types.SimpleNamespace(
    cuda=types.SimpleNamespace(device_count=lambda: count), device=lambda *parts: ":".join(map(str, parts))
)
os.write(1, f"{os.environ['RANK']}/{ringd.device(*sys.argv[1:])}/{visible} ".encode())
"""


@pytest.mark.parametrize(
    ("visible", "flags", "listed", "wanted"),
    [
        ("1,3", [], [], "0/cuda:0/1,3 1/cuda:1/1,3"),
        ("1,3", ["--bind-gpu"], [], "0/cuda:0/1 1/cuda:0/3"),
        ("4,5,6,7", [], ["1,3"], "0/cuda:1/4,5,6,7 1/cuda:3/4,5,6,7"),
        ("4,5,6,7", ["--devices", "1,3"], [], "0/cuda:1/4,5,6,7 1/cuda:3/4,5,6,7"),
        ("4,5,6,7", ["--bind-gpu", "--devices", "1,3"], [], "0/cuda:0/5 1/cuda:0/7"),
        ("GPU-a,GPU-b", [], [], "0/cuda:0/GPU-a,GPU-b 1/cuda:1/GPU-a,GPU-b"),
        ("MIG-a,MIG-b", ["--bind-gpu"], [], "0/cuda:0/MIG-a 1/cuda:0/MIG-b"),
        ("0", [], [], "0/cuda:0/0 1/cuda:0/0"),
        ("", [], ["1,3"], "0/cpu/ 1/cpu/"),
        ("-1", [], [], "0/cpu/-1 1/cpu/-1"),
    ],
)
def test_device_of_each_rank(visible, flags, listed, wanted):
    output = run(*ringd_run("-n", "2", *flags), "-c", SHOW_DEVICE, *listed, CUDA_VISIBLE_DEVICES=visible)
    assert sorted(output.split()) == wanted.split()
