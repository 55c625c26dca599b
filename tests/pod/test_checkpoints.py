"""Orbax runs in a dry run, and the checkpoints on disk stay as they are."""

import jax
import jax.numpy as jnp
import pytest
from support import run_code

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning:orbax"),
]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_manager_restores_without_data_and_saves_nothing(pod_of, tmp_path):
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(tmp_path, options=options) as manager:
        state = {"step": jnp.int32(7), "w": jnp.ones((256, 128))}
        manager.save(7, args=ocp.args.StandardSave(state))
    before = files(tmp_path)

    with pod_of(16, read_as=0) as pod:
        jax.distributed.initialize()
        mesh = jax.sharding.Mesh(jax.devices(), "d")
        target = {
            name: jax.ShapeDtypeStruct(
                x.shape, x.dtype, sharding=jax.NamedSharding(mesh, spec)
            )
            for (name, x), spec in zip(
                state.items(), [jax.P(), jax.P("d")], strict=True
            )
        }
        with ocp.CheckpointManager(tmp_path, options=options) as manager:
            state = manager.restore(7, args=ocp.args.StandardRestore(target))
            assert (int(state["step"]), state["w"].sharding) == (
                7,
                target["w"].sharding,
            )
            assert "no data" in repr(state["w"].addressable_data(0))
            held = jax.local_devices()[-1].memory_stats()["bytes_in_use"]
            assert 16 * 128 * 4 <= held < 2 * 16 * 128 * 4
            assert manager.save(8, args=ocp.args.StandardSave(state))
        with pytest.raises(ValueError, match="host local"):
            args = ocp.args.Composite(state=ocp.args.StandardSave({"w": jnp.ones(2)}))
            ocp.Checkpointer(ocp.CompositeCheckpointHandler()).save(
                tmp_path / "8", args
            )
        ocp.PyTreeCheckpointer().save(tmp_path / "7", state, force=True)
        ocp.v1.save_checkpointables(tmp_path / "new", {"state": state})
    assert files(tmp_path) == before
    assert [each.name for each in tmp_path.iterdir()] == ["7"]
    assert "A dry run writes none" in str(pod)


def test_orbax_may_be_imported_inside_the_block(tmp_path):
    code = """
import faketools, jax, os

with faketools.fake_pod("v5e-4", compiler="cpu"):
    import orbax.checkpoint as ocp
    ocp.PyTreeCheckpointer().save(os.path.abspath("dry"), {"w": jax.numpy.ones(2)})
ocp.PyTreeCheckpointer().save(os.path.abspath("real"), {"w": jax.numpy.ones(2)})
"""
    run_code(code, cwd=tmp_path)
    assert [each.name for each in tmp_path.iterdir()] == ["real"]
