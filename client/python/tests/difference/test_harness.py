"""The harness must be able to fail."""

import pytest

from difference.harness import PLAIN, WATCHED, Outcome, find_differences


@pytest.fixture(autouse=True)
def all_modes(monkeypatch):
    monkeypatch.delenv("DIFFERENCE_MODES", raising=False)


def report_on(changed, change):
    def run(mode):
        fields = {"codes": [0, 0], "outputs": {"rank0": ["step 1 loss 0.5"]}, "log": f'level=INFO msg="{mode.proof}"'}
        return Outcome(**fields | (change if mode is changed else {}))

    return find_differences(run, tolerance=1e-5)


@pytest.mark.parametrize(
    ("mode", "change", "words"),
    [
        (WATCHED, {"codes": [0, 1]}, "exit codes [0, 1], not [0, 0]"),
        (WATCHED, {"outputs": {"rank0": ["step 1 loss 0.5001"]}}, "rank0 differs"),
        (WATCHED, {"outputs": {"rank0": ["step 2 loss 0.5"]}}, "rank0 differs"),
        (WATCHED, {"outputs": {}}, "rank0 differs"),
        (WATCHED, {"log": ""}, "0 lines of the log say 'ringd watches'"),
        (WATCHED, {"log": "level=INFO ringd watches\n" * 2}, "2 lines of the log say 'ringd watches'"),
        (WATCHED, {"log": "level=INFO ringd watches\nlevel=WARN late"}, "ringd complains"),
        (PLAIN, {"log": "level=INFO ringd carries"}, "1 lines of the log say 'ringd carries'"),
        (PLAIN, {"codes": [0, 1]}, "the program itself is at fault"),
        (PLAIN, {"outputs": {"rank0": []}}, "the program itself is at fault"),
    ],
)
def test_a_difference_is_found(mode, change, words):
    assert words in report_on(mode, change)


def test_a_float_may_differ_within_the_tolerance():
    assert report_on(WATCHED, {"outputs": {"rank0": ["step 1 loss 0.5000001"]}}) == ""
