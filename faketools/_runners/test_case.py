"""The base class for absl tests."""

import unittest
from typing import Any, NoReturn

from absl.testing import parameterized

from faketools._runners import leak_checks
from faketools._util.lifecycle import running_fakes


def _no_variant(*args: object, **kwargs: object) -> NoReturn:
    raise RuntimeError(
        "self.variant is not defined here. It exists in the body of a test that is "
        "decorated with @faketools.variants or @faketools.all_variants."
    )


class TestCase(parameterized.TestCase):
    """A `parameterized.TestCase` whose tests cannot affect one another.

    Trace counters start afresh in each test. A test fails if it leaves a `chexify`
    failure uncollected, or a fake running; the fake is then stopped. None of this
    depends on a subclass calling `super().setUp()`.

    Example:
        >>> class AbsTest(faketools.TestCase):
        ...     @faketools.variants(with_jit=True, without_jit=True)
        ...     def test_abs(self):
        ...         self.assertEqual(self.variant(abs)(-2), 2)
        >>> import unittest
        >>> tests = unittest.TestLoader().loadTestsFromTestCase(AbsTest)
        >>> tests.run(unittest.TestResult())
        <unittest.result.TestResult run=2 errors=0 failures=0>
    """

    __module__ = "faketools"

    # In a test with `@variants`, wraps a function in the current variant.
    variant: Any = staticmethod(_no_variant)

    def run(
        self, result: unittest.TestResult | None = None
    ) -> unittest.TestResult | None:
        self.__isolate()
        return super().run(result)

    def debug(self) -> None:
        self.__isolate()
        super().debug()

    def __isolate(self) -> None:
        leak_checks.reset_trace_counters()
        # The first cleanup runs last, after those that stop the test's fakes.
        if "tearDown" in vars(self):
            # `pytest --pdb` puts tearDown off, so only the plugin can tell a leak.
            self.addCleanup(leak_checks.collect_chexify_failures)
        else:
            self.addCleanup(leak_checks.finish_test, running_fakes())
