import functools
import inspect

import pytest

import faketools


def add(a, b=0):
    """Adds."""
    return a + b


@pytest.mark.parametrize(
    ("wrapped", "message"),
    [
        (faketools.warn_deprecated_function(add), r"function add is deprecated\.$"),
        (faketools.warn_deprecated_function(add, "plus"), "Use plus instead"),
        (
            faketools.create_deprecated_function_alias(add, "m.add", "m.sum"),
            "m.sum is deprecated. Use m.add instead",
        ),
        (faketools.warn_only_n_pos_args_in_future(add, n=1), "add: .*the first 1"),
        (faketools.warn_keyword_args_only_in_future(add), "add: all arguments"),
    ],
)
def test_the_warning_points_at_the_caller(wrapped, message):
    with pytest.warns(DeprecationWarning, match=message) as caught:
        assert wrapped(1, 2) == 3
    assert [warning.filename for warning in caught] == [__file__]
    assert (wrapped.__doc__, inspect.signature(wrapped)) == (
        "Adds.",
        inspect.signature(add),
    )


@pytest.mark.filterwarnings("error")
def test_keywords_do_not_warn():
    assert faketools.warn_only_n_pos_args_in_future(add, 1)(1, b=2) == 3
    assert faketools.warn_keyword_args_only_in_future(add)(a=1, b=2) == 3


def test_a_function_without_a_name():
    with pytest.warns(DeprecationWarning, match="partial"):
        faketools.warn_deprecated_function(functools.partial(add, 1))()


def test_misuse_is_refused():
    with pytest.raises(TypeError, match="functools.partial"):
        faketools.warn_deprecated_function("plus")
    with pytest.raises(TypeError, match="integer"):
        faketools.warn_only_n_pos_args_in_future(add, "1")
    with pytest.raises(ValueError, match="0 or more"):
        faketools.warn_only_n_pos_args_in_future(add, -1)
