import faketools as ft


def test_every_exception_has_the_common_base_and_a_builtin_one():
    exports = [getattr(ft, name) for name in ft.__all__ if name != "Error"]
    errors = [x for x in exports if isinstance(x, type) and issubclass(x, Exception)]
    assert len(errors) >= 12
    for error in errors:
        assert issubclass(error, ft.Error)
        assert issubclass(error, (RuntimeError, TypeError, ValueError))
