"""What naming the first line adds to assert_mesh_invariant, on the example model."""

import contextlib
import pathlib
import sys
import time

import jax
import pytest
from timing import describe_machine, print_table

import faketools

sys.path.append(str(pathlib.Path(__file__).parent.parent / "examples"))
import transformer

MESH = {"fsdp": 2, "expert": 2, "seq": 2, "tp": 2}


def seconds(bug):
    config = transformer.Config(bug=bug, layers=1)
    start = time.perf_counter()
    with (
        pytest.raises(AssertionError, match="The first operation")
        if bug
        else contextlib.nullcontext()
    ):
        faketools.assert_mesh_invariant(lambda _: transformer.train(config, 1), [MESH])
    return time.perf_counter() - start


def first_and_repeated(bug):
    jax.clear_caches()
    return seconds(bug), seconds(bug)


if __name__ == "__main__":
    print(describe_machine())
    passing, failing = map(first_and_repeated, (None, "missing_psum"))
    rows = zip(("First", "Repeated"), passing, failing, strict=True)
    print_table(
        ["Check", "Passing, s", "Failing, s", "Ratio"],
        [[name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}"] for name, a, b in rows],
    )
