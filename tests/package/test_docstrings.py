"""Every public function and class is documented, with an example that runs."""

import doctest
import inspect
import re
import types

import jax
import numpy as np
import pytest

import faketools
from faketools._devices import fake as devices

OWN = {
    name: value
    for name in faketools.__all__
    if isinstance(value := getattr(faketools, name), type | types.FunctionType)
    and value.__module__ == "faketools"
}
COMMON_OPTIONS = {
    "custom_message",
    "custom_message_format_vars",
    "include_default_message",
    "exception_type",
}


@pytest.mark.parametrize("name", [n for n in OWN if not isinstance(OWN[n], type)])
def test_each_argument_is_described(name):
    described = set(re.findall(r"^    \**(\w+):", inspect.getdoc(OWN[name]), re.M))
    arguments = inspect.signature(OWN[name]).parameters.keys() - COMMON_OPTIONS
    assert arguments <= described


@pytest.mark.parametrize("name", OWN)
def test_example(name, request):
    request.addfinalizer(devices._lasting.close)  # What `set_n_cpu_devices` began.
    names = {"faketools": faketools, "jax": jax, "jnp": jax.numpy, "np": np}
    names["__name__"] = "__main__"
    text = inspect.getdoc(OWN[name])
    test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert "\nExample:\n" in text and test.examples
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert not doctest.DocTestRunner(optionflags=flags).run(test).failed
