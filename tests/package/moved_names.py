"""Takes private names of JAX away from faketools, as a release of JAX might.

A name is hidden from faketools alone, since JAX would have changed its own uses of it.
Run as a script, it hides each name in turn, in a fork of a fresh process.
"""

import contextlib
import json
import os
import traceback

import jax
import numpy as np

import faketools as ft
from faketools._jax.lookup import Name, unsupported

X = np.ones(2, "f")
hidden, asked = set(), set()


def watch_jax():
    find = Name.place.func

    def place(name):
        asked.add(str(name))
        if str(name) in hidden or "all" in hidden:
            raise unsupported(str(name))
        return find(name)

    Name.place = property(place)


def total():
    return jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(X).tolist()


def mapped_total():
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    body = lambda x: jax.lax.psum(x, "i")
    return jax.shard_map(body, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())(X)


def under(function, *fakes):
    def feature():
        with contextlib.ExitStack() as stack:
            for name, *args in fakes:
                stack.enter_context(getattr(ft, name)(*args))
            return np.asarray(function()).tolist()

    return feature


def with_variants():
    @ft.all_variants(with_pmap=False)
    def test(variant):
        assert variant(abs)(-1) == 1

    test()


def checked():
    return ft.chexify(jax.jit(ft.assert_tree_all_finite), async_check=False)(X)


FEATURES = {
    "fake_pmap": under(total, ["fake_pmap"]),
    "fake_jit": under(lambda: jax.jit(float)(1), ["fake_jit"]),
    "fake_devices": under(total, ["fake_devices", 2]),
    "fake_mesh": under(mapped_total, ["fake_mesh", 2]),
    "lockstep": under(total, ["lockstep"]),
    "fake_layouts": under(lambda: jax.jit(abs)(X), ["fake_layouts"]),
    "fake_precision": under(lambda: jax.numpy.dot(X, X), ["fake_precision", "tpu"]),
    "cache": under(lambda: jax.jit(abs)(X), ["fake_compilation_cache"]),
    "max_compiles": under(lambda: jax.jit(abs)(X), ["assert_max_compiles", 1]),
    "collectives": lambda: ft.assert_collectives(jax.jit(abs).lower(X)),
    "values": lambda: ft.assert_trees_all_close(X, X),
    "shapes": lambda: ft.assert_shape(X, (2,)),
    "variants": with_variants,
    "chexify": checked,
}


def in_a_fork(function, *args):
    read, write = os.pipe()
    if not (child := os.fork()):
        try:
            result = function(*args)
        except BaseException:
            result = {"error": traceback.format_exc()}
        os.write(write, json.dumps(result).encode())
        os._exit(0)
    os.close(write)
    with open(read) as pipe:
        result = json.load(pipe)
    os.waitpid(child, 0)
    return result


def survey(feature):
    return {"result": FEATURES[feature](), "names": sorted(asked)}


def without(name, expected):
    """Each feature works or says what is missing, and JAX is afterwards as it was."""
    hidden.add(name)
    for feature, result in expected.items():
        with contextlib.suppress(ft.UnsupportedJaxError):
            assert FEATURES[feature]() == result, feature
    hidden.clear()
    assert jax.device_count() == 1 and not jax.config.jax_disable_jit
    with contextlib.suppress(ValueError):
        raise AssertionError(f"pmap is still faked: {total()}")
    return {}


def main():
    for name in ft.__all__:
        getattr(ft, name)
    watch_jax()
    surveys = {feature: in_a_fork(survey, feature) for feature in FEATURES}
    errors = {f: found["error"] for f, found in surveys.items() if "error" in found}
    assert not errors, errors
    names = sorted({name for found in surveys.values() for name in found["names"]})
    for name in names:
        users = {f: s["result"] for f, s in surveys.items() if name in s["names"]}
        assert len(users) < len(FEATURES), f"Everything needs {name}."
        if error := in_a_fork(without, name, users).get("error"):
            print(f"Without {name}:\n{error}")
    print(len(names), "names")


if __name__ == "__main__":
    main()
