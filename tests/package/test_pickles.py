"""Pickles of public objects: those of earlier releases load, and new ones will."""

import enum
import pickle
import pickletools
import types
from pathlib import Path

import pytest
from support import run_code

import faketools

# Made with release 0.1.0, before the private modules moved. Never make it again.
RELEASED = Path(__file__).with_name("release-0.1.0.pickle")


@pytest.fixture(scope="module")
def old():
    return pickle.loads(RELEASED.read_bytes())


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


def test_it_loads_before_anything_is_imported():
    run_code("import pickle, sys; pickle.load(open(sys.argv[1], 'rb'))", RELEASED)


def test_new_pickles_name_only_the_package(old):
    kinds = type, types.FunctionType, enum.Enum
    exported = [getattr(faketools, name) for name in faketools.__all__]
    ours = [x for x in exported if isinstance(x, kinds) and "faketools" in x.__module__]
    stored = pickle.dumps([ours, old, faketools.ChexifyChecks])
    texts = {arg for _, arg, _ in pickletools.genops(stored) if isinstance(arg, str)}
    assert "faketools" in texts
    assert not [text for text in texts if text.startswith("faketools.")]
