"""Whichever fakes start and stop, in whichever order, JAX is afterwards as it was."""

import contextlib
import itertools
import sys

import jax
import pytest

import faketools as ft
from faketools._jax.lookup import Name
from faketools._jax.names import Names, private

FAKES = {
    "cache": ft.fake_compilation_cache,
    "colocated": ft.fake_colocated_python,
    "devices": lambda: ft.fake_devices(2),
    "jit": ft.fake_jit,
    "layouts": ft.fake_layouts,
    "lockstep": ft.lockstep,
    "mesh": lambda: ft.fake_mesh(4),
    "named mesh": lambda: ft.fake_mesh("v5e-4"),
    "pmap": ft.fake_pmap,
    "pod": lambda: ft.fake_pod("h100-8", compiler="cpu"),
    "precision": lambda: ft.fake_precision("tpu"),
}


def holders():
    """Returns JAX's modules, classes, primitives and tables of rules, as mappings."""
    modules = list(sys.modules.items())
    owners = {name: x for name, x in modules if name.split(".")[0] in ("jax", "jaxlib")}
    for name, module in list(owners.items()):
        for key, value in list(vars(module).items()):
            if issubclass(type(value), (type, private.core.Primitive)):
                owners[f"{name}.{key}"] = value
    # A class is found in each module that imports it.
    distinct = {id(owner): name for name, owner in owners.items()}.values()
    return {
        **{name: vars(owners[name]) for name in distinct},
        "lowering rules": private.lowering_rules,
        "result handlers": private.global_result_handlers,
        "checkify rules": private.checkify_rules,
        **private.platform_lowering_rules,
    }


@pytest.fixture(scope="module")
def jax_holders():
    # The first start of a fake imports modules, and registers its types for good.
    for make in FAKES.values():
        with make():
            pass
    for name in vars(Names).values():
        if isinstance(name, Name):
            with contextlib.suppress(ft.UnsupportedJaxError):
                name.value  # noqa: B018
    return holders()


def changes(holders, before):
    return [
        f"{name}: {key}"
        for name, now in holders.items()
        if len(now) != len(old := before[name])
        or any(a is not b for a, b in zip(now.values(), old.values(), strict=True))
        for key in {*now, *old}
        if now.get(key, changes) is not old.get(key, changes)
    ]


@pytest.mark.parametrize("first", FAKES)
def test_every_pair_in_every_order(first, jax_holders):
    devices, settings = jax.devices(), dict(jax.config.values)
    before = {name: dict(contents) for name, contents in jax_holders.items()}
    for second, stops in itertools.product(FAKES, (iter, reversed)):
        pair = [FAKES[first](), FAKES[second]()]
        for fake in pair:
            fake.start()
        assert changes(jax_holders, before)
        for fake in stops(pair):
            fake.stop()
        assert changes(jax_holders, before) == [], (second, stops)
        assert (jax.devices(), jax.config.values) == (devices, settings), second
