import typing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, run_python

import faketools


def test_aliases_work_with_isinstance():
    arrays = [jnp.ones(1), np.ones(1), np.float32(1), np.True_]
    assert all(isinstance(x, faketools.Array) for x in arrays)
    assert not isinstance(1.0, faketools.Array)
    assert all(isinstance(x, faketools.Numeric) for x in [*arrays, 1, 1.0])
    assert isinstance(jax.random.key(0), faketools.PRNGKey)
    assert isinstance(jax.devices()[0], faketools.Device)
    assert isinstance(jax.tree.structure(1), faketools.PyTreeDef)


@pytest.mark.parametrize("name", ["ArrayTree", "ArrayDeviceTree", "ArrayNumpyTree"])
def test_tree_aliases_resolve_in_a_users_module(name):
    def f(tree: getattr(faketools, name) | None): ...

    leaves = typing.get_args(typing.get_type_hints(f)["tree"])
    assert (float in leaves) == (name == "ArrayTree")
    assert type(None) in leaves


@pytest.mark.slow
def test_mypy_accepts_a_program_and_finds_its_mistakes(tmp_path):
    program = Path(__file__).with_name("typed_program.py")
    options = "--config-file=", "--warn-unused-ignores", "--follow-imports=silent"
    run_python("-m", "mypy", *options, f"--cache-dir={tmp_path}", program, cwd=ROOT)
