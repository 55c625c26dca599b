"""Runs each program of `cases/` on real devices and under each fake."""

import contextlib
import pickle

import pytest
from replicas.cases import (
    pmap_basics,
    pmap_corners,
    pmap_meshes,
    shard_map_basics,
    shard_map_corners,
)
from replicas.oracle import assert_same, outcome, real_outcome
from support import ROOT, run_code

import faketools


def cases_of(*modules):
    return {
        name.removeprefix("case_"): case
        for module in modules
        for name, case in vars(module).items()
        if name.startswith("case_")
    }


PMAP_CASES = cases_of(pmap_basics, pmap_corners)
PMAP_MESH_CASES = cases_of(pmap_meshes)
ALL_PMAP_CASES = PMAP_CASES | PMAP_MESH_CASES
SHARD_MAP_CASES = cases_of(shard_map_basics, shard_map_corners)

# Each is listed in docs/fidelity.md. The test fails if one of them stops differing.
DIFFERENT = {
    "quirk_pmax_drops_nan",
    "quirk_unsharded_donated_input_survives",
    "rejects_quirk_output_remapped_along_another_axis",
    "rejects_quirk_untiled_all_gather_of_typed_key",
}
ON_A_MESH = {"quirk_pmax_drops_nan"}
UNCOMPILED = DIFFERENT | {"trace_counts", "trace_once_freezes_closure"}
PMAP_FAKES = {
    "compiled": (faketools.fake_pmap, DIFFERENT),
    "uncompiled": (lambda: faketools.fake_pmap(jit_result=False), UNCOMPILED),
    "lockstep": (
        faketools.lockstep,
        UNCOMPILED | {"rejects_traced_branch", "checkpoint_policy_around_pmap"},
    ),
}
ENGINES = [
    pytest.param(name, marks=[] if name == "compiled" else pytest.mark.slow)
    for name in PMAP_FAKES
]
NEED_TRACING = {"blocks_keep_their_rank", "rejects_scan_carry_that_becomes_varying"}


def check(name, case, fake, known_to_differ):
    real = real_outcome(case)
    assert isinstance(real, Exception) == name.startswith("rejects_"), real
    with fake():
        got = outcome(case)
    differs = name in known_to_differ
    with pytest.raises(AssertionError) if differs else contextlib.nullcontext():
        assert_same(got, real)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", PMAP_CASES)
def test_pmap(name, engine):
    check(name, PMAP_CASES[name], *PMAP_FAKES[engine])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", PMAP_MESH_CASES)
def test_pmap_of_values_on_a_mesh(name, engine):
    with faketools.fake_devices(8):
        check(name, PMAP_MESH_CASES[name], *PMAP_FAKES[engine])


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_PMAP_CASES)
def test_pmap_on_a_fake_mesh(name):
    check(name, ALL_PMAP_CASES[name], lambda: faketools.fake_mesh(8), ON_A_MESH)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHARD_MAP_CASES)
def test_shard_map_in_lockstep(name):
    with faketools.fake_devices(8):
        check(name, SHARD_MAP_CASES[name], faketools.lockstep, NEED_TRACING)


@pytest.mark.parametrize("name", SHARD_MAP_CASES)
@pytest.mark.filterwarnings("ignore:.*involuntary full rematerialization")
def test_shard_map_on_a_fake_mesh(name):
    check(name, SHARD_MAP_CASES[name], lambda: faketools.fake_mesh(8), ())


@pytest.mark.slow
def test_fake_devices_are_like_devices_that_jax_starts_with(tmp_path):
    """This is what makes `fake_devices` fit to be the oracle above."""
    names = [name for name in SHARD_MAP_CASES if "rejects" not in name][::4]
    code = """
        import pickle, sys
        from replicas.oracle import outcome
        from replicas.test_differential import SHARD_MAP_CASES
        with open(sys.argv[1], "wb") as file:
            pickle.dump([outcome(SHARD_MAP_CASES[n]) for n in sys.argv[2:]], file)
    """
    path = tmp_path / "outcomes"
    run_code(code, path, *names, env={"JAX_NUM_CPU_DEVICES": "8"}, cwd=ROOT / "tests")
    for name, native in zip(names, pickle.loads(path.read_bytes()), strict=True):
        assert_same(real_outcome(SHARD_MAP_CASES[name]), native)
