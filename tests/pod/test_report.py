"""Traffic by slices and the bound on time, against figures worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import Mesh, NamedSharding

import faketools as ft
from faketools._hardware.description import GPUS, TPUS
from faketools._hardware.speeds import speeds_of

MIB = 2**20
NVLINK, NETWORK = 450e9, 50e9  # Of an H100.
BOTH = pytest.mark.parametrize(
    "compiler", [{"compiler": "cpu"}, pytest.param({}, marks=pytest.mark.gpu)]
)


def dry_run(body, name="h100-16", sizes=(2, 8), **options):
    """Maps `body` over 1 MiB on each device. `far` is the axis that comes first."""
    with ft.fake_pod(name, **options) as pod:
        mesh = Mesh(np.reshape(jax.devices(), sizes), ("far", "near"))
        rows = P(mesh.axis_names)
        x = jnp.ones(
            (512 * mesh.size, 1024), "bfloat16", device=NamedSharding(mesh, rows)
        )
        mapped = jax.shard_map(
            body, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False
        )
        jax.jit(mapped)(x)
        inside_the_block = str(pod)
    assert str(pod) == inside_the_block
    return pod, pod.programs[-1]


def sizes_of(program):
    return [(t.axes, t.inside_bytes, t.across_bytes) for t in program.traffic]


def links(program):
    bound = program.time_bound
    return pytest.approx((bound.inside_seconds, bound.across_seconds))


def gathered(axis):
    return lambda x: lax.all_gather(x, axis, tiled=True)


@BOTH
def test_an_axis_across_hosts_shows_and_sets_the_bound(compiler):
    pod, program = dry_run(lambda x: gathered("near")(lax.psum(x, "far")), **compiler)
    assert sizes_of(program) == [(("far",), 0, MIB), (("near",), 8 * MIB, 0)]
    assert links(program) == (7 * MIB / NVLINK, MIB / 2 / NETWORK)
    assert program.time_bound.set_by == "traffic over 'near' inside slices"
    report = str(pod)
    assert "far: 1.0 MiB across slices" in report
    assert "near: 8.0 MiB inside slices" in report
    assert "Lower bound on the time of a call" in report
    assert "at least 16.3 us  set by traffic over 'near' inside slices" in report


@pytest.mark.parametrize(
    ("body", "inside", "across"),
    [
        # A host needs the other's 8 MiB once, and its GPUs then share them.
        (gathered(("far", "near")), 14, 1),
        (lambda x: lax.psum_scatter(x, ("far", "near"), tiled=True), 14 / 16, 1 / 16),
        (lambda x: lax.all_to_all(x, ("far", "near"), 0, 0, tiled=True), 7 / 16, 1 / 2),
        (lambda x: lax.ppermute(x, "far", [(0, 1), (1, 0)]), 0, 1),
        (
            lambda x: lax.ppermute(x, ("far", "near"), [(i, i + 1) for i in range(15)]),
            14 / 16,
            1 / 16,
        ),
        (lambda x: lax.fori_loop(0, 5, lambda _, x: lax.psum(x, "far"), x), 0, 5 / 2),
    ],
)
def test_each_collective_counts_the_least_that_it_must_move(body, inside, across):
    _, program = dry_run(body, compiler="cpu")
    assert links(program) == (inside * MIB / NVLINK, across * MIB / NETWORK)


def test_what_the_data_may_skip_is_shown_but_is_not_in_the_bound():
    def turn(x):
        return lax.psum(x @ x.T @ x, "far")

    def body(x):
        x = lax.while_loop(lambda x: x[0, 0] > 0, turn, x)
        return lax.cond(x[0, 1] > 0, lambda x: lax.psum(x, "near"), jnp.sin, x)

    pod, program = dry_run(body, compiler="cpu")
    assert [each.open_ended for each in program.traffic] == [True, False]
    assert program.time_bound.seconds == 0
    assert "17.2 G+  far: 1.0 MiB+ across slices" in str(pod)


def test_a_rack_is_one_slice():
    pod, program = dry_run(gathered("far"), "gb200-8", (2, 4), compiler="cpu")
    assert sizes_of(program) == [(("far",), 2 * MIB, 0)]
    assert "far: 2.0 MiB\n" in str(pod)


def test_the_two_devices_of_a_chip_need_no_link():
    _, program = dry_run(gathered("near"), "tpu7x-8", (4, 2), compiler="cpu")
    assert program.time_bound.seconds == 0


def test_tpu_slices_are_joined_by_their_network():
    _, program = dry_run(gathered("far"), "v5e-4", (2, 4), slices=2, compiler="cpu")
    assert program.time_bound.set_by == "traffic over 'far' across slices"
    assert program.time_bound.seconds == pytest.approx(MIB / 3.125e9)


@pytest.mark.parametrize(("dtype", "rate"), [("bfloat16", 197e12), ("int8", 394e12)])
def test_computation_is_bounded_by_the_peak_for_its_type(dtype, rate):
    with ft.fake_pod("v5e-4", compiler="cpu") as pod:
        x = jnp.ones((1024, 1024), dtype)
        x @ x
    program = pod.programs[-1]
    assert (program.flops, program.traffic) == (2 * 1024**3, ())
    assert program.time_bound.set_by == "computation"
    assert program.time_bound.seconds == pytest.approx(program.flops / rate)


def test_every_named_chip_has_speeds_and_an_unknown_one_has_no_bound(tmp_path):
    assert all(map(speeds_of, (TPUS | GPUS).values()))
    description = "gpu_device_info { device_memory_size: 1000000000\n}"
    (tmp_path / "gpu.pbtxt").write_text(description)
    with ft.fake_pod(f"{tmp_path}/gpu.pbtxt:1", compiler="cpu") as pod:
        jnp.ones((8, 8)) @ jnp.ones((8, 8))
    assert pod.programs[-1].time_bound is None
    assert "bound" not in str(pod)


def test_the_report_of_a_run_that_did_not_fit_says_so():
    with ft.fake_pod("v5e-4", compiler="cpu") as pod:
        assert "OUT OF MEMORY" not in str(pod)
        with pytest.raises(ft.PodMemoryError):
            jnp.ones((2**18, 2**18))
    _, failure, peak, *_ = str(pod).splitlines()
    assert failure.startswith("OUT OF MEMORY: broadcast_in_dim needs 256.0 GiB")
    assert peak.endswith("without what did not fit")
