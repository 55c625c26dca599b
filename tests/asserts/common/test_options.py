"""What all assertions share: options, being disabled, and tracebacks."""

import inspect
import traceback

import pytest

import faketools as ft

MODULES = ("._asserts.arrays.", ".placement.devices", ".max_traces")
NAMES = [
    name
    for name, module in ft._module_by_export().items()
    if name.startswith("assert_") and any(part in module for part in MODULES)
]


@pytest.mark.parametrize("name", NAMES)
def test_options_are_visible_and_others_refused(name):
    check = getattr(ft, name)
    parameters = inspect.signature(check).parameters
    assert parameters["exception_type"].default is AssertionError
    assert {"custom_message", "include_default_message"} < set(parameters)
    with pytest.raises(TypeError, match="custom_mesage"):
        check(custom_mesage="")
    with pytest.raises(TypeError, match="exception class"):
        check(exception_type="ValueError")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"custom_message": "{a} %s"}, "assert_equal: 1 != 2\n{a} %s"),
        ({"custom_message": "mine", "include_default_message": False}, "mine"),
        ({"include_default_message": False}, "assert_equal failed"),
        (
            {"custom_message": "step {}", "custom_message_format_vars": [3]},
            "assert_equal: 1 != 2\nstep 3",
        ),
        (
            {"custom_message": "{a}", "custom_message_format_vars": [3]},
            "assert_equal: 1 != 2\n{a} [3]",
        ),
    ],
)
def test_messages(options, text):
    with pytest.raises(AssertionError) as caught:
        ft.assert_equal(1, 2, **options)
    assert str(caught.value) == text


@pytest.mark.parametrize(
    "bad", [{"rtol": -1}, {"atol": float("nan")}, {"strict": "no"}]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(AssertionError, match="must be"):
        ft.assert_trees_all_close(1, 1, **bad)


def test_if_args_not_none_and_plain_traceback():
    ft.if_args_not_none(ft.assert_rank, None, 1)
    with pytest.raises(AssertionError) as caught:
        ft.if_args_not_none(ft.assert_rank, 1.0, 1)
    text = "".join(traceback.format_exception(caught.value))
    assert text.count("File ") == 1
    assert __file__ in text


def test_disabling():
    ft.disable_asserts()
    try:
        ft.assert_equal(1, 2)
    finally:
        ft.enable_asserts()
    with pytest.raises(AssertionError):
        ft.assert_equal(1, 2)
