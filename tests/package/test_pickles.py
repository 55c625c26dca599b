"""Pickles of public objects: those of earlier releases load, and new ones will."""

import contextlib
import enum
import inspect
import pickle
import pickletools
import sys
import types
import zipfile
from pathlib import Path

import jax
import pytest
from support import run_code

import faketools

# Each was made with the release in its name, where 0.1.0 is 892affa. Never make them
# again. The archive has fakes, and what cloudpickle stores by value.
RELEASED = [
    Path(__file__).with_name(f"release-{x}.pickle") for x in ("0.1.0", "df059fc")
]
ARCHIVE = zipfile.Path(Path(__file__).with_name("earlier-releases.zip"))


@pytest.fixture(scope="module", params=RELEASED, ids=lambda path: path.stem)
def old(request):
    return pickle.loads(request.param.read_bytes())


@pytest.fixture(scope="module", params=["892affa", "df059fc"])
def by_value(request):
    python = "{}.{}".format(*sys.version_info)
    stored = ARCHIVE / f"{request.param}-python{python}.cloudpickle"
    if not stored.exists():
        pytest.skip("cloudpickle stores bytecode, which is for one version of Python.")
    return pickle.loads(stored.read_bytes())


def private_modules_in(stored):
    texts = {arg for _, arg, _ in pickletools.genops(stored) if isinstance(arg, str)}
    assert "faketools" in texts
    return [text for text in texts if text.startswith("faketools.")]


def arguments_of(fake):
    call, _ = fake.__reduce_ex__(4)
    bound = inspect.signature(call.func).bind(*call.args, **call.keywords)
    bound.apply_defaults()
    return call.func, bound.arguments


def check_fakes(fakes):
    """Each is under the text of the call that made it."""
    for call, fake in fakes.items():
        assert arguments_of(fake) == arguments_of(eval(f"faketools.{call}"))
        assert not private_modules_in(stored := pickle.dumps(fake))
        assert arguments_of(pickle.loads(stored)) == arguments_of(fake)
    with fakes["fake_jit()"]:
        assert jax.config.jax_disable_jit


def test_functions_classes_and_errors(old):
    assert len(old["names"]) > 90
    for name, value in old["names"].items():
        assert value is getattr(faketools, name)
    for name, error in old["errors"].items():
        assert type(error) is getattr(faketools, name) and str(error) == "text"
    assert old["errors"]["HostError"].process_index == 3


def test_objects_are_whole(old):
    assert old["dimensions"]["BT"] == (2, 3)
    assert old["variant"] is faketools.ChexVariantType.WITH_PMAP
    assert old["checks"] == faketools.ChexifyChecks
    assert type(old["replaceable"]) is faketools.Replaceable
    assert old["collectives"].counts() == {"all_reduce": 1}
    assert "train.py:7 psum" in repr(old["collectives"])
    assert old["collectives"][0] == pickle.loads(pickle.dumps(old["collectives"][0]))
    assert (old["call"].name, old["call"].blocking, len(old["log"])) == (
        "load",
        True,
        0,
    )
    assert old["cache"].missed == ("jit_abs",)


def test_fakes_are_made_anew():
    for stored in RELEASED[1], ARCHIVE / "892affa.pickle":
        check_fakes(pickle.loads(stored.read_bytes())["fakes"])


def test_fakes_keep_the_arguments_in_their_closures(by_value):
    check_fakes(by_value["fakes"])
    with by_value["fakes"]["fake_devices(3)"]:
        assert jax.device_count() == 3


def test_classes_and_functions_by_value(by_value):
    layer = jax.tree.map(lambda x: x + 1, by_value["layer"].replace(name="top"))
    assert (layer.w, layer.name) == (3, "top")
    with pytest.warns(DeprecationWarning, match="abs"):
        assert by_value["deprecated"](-1) == 1


def test_a_block_still_checks():
    block = pickle.loads((ARCHIVE / "df059fc-block.pickle").read_bytes())
    with pytest.raises(AssertionError, match="1 read of a device value"), block:
        float(jax.numpy.ones(()))


def test_a_fake_that_no_public_function_made():
    own = faketools.Fake("own(", contextlib.nullcontext)
    with pickle.loads(pickle.dumps(own)) as copy:
        assert repr(copy) == "own("


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.stem)
def test_it_loads_before_anything_is_imported(path):
    run_code("import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))", path)


def test_new_pickles_name_only_the_package(old):
    kinds = type, types.FunctionType, enum.Enum
    exported = [getattr(faketools, name) for name in faketools.__all__]
    ours = [x for x in exported if isinstance(x, kinds) and "faketools" in x.__module__]
    stored = pickle.dumps([ours, old, faketools.ChexifyChecks])
    assert not private_modules_in(stored)
