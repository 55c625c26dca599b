"""How a test with variants is found and run. None may vanish."""

import functools
import unittest
from unittest import mock

import jax
import pytest
from absl.testing import absltest, parameterized

import faketools
from faketools import all_variants, params_product, variants

two = variants(with_jit=True, without_jit=True)
BOTH = ["with_jit", "without_jit"]


def names(test_case):
    return unittest.defaultTestLoader.getTestCaseNames(test_case)


def transparent(test):
    return functools.wraps(test)(lambda *args, **kwargs: test(*args, **kwargs))


def opaque(test):
    def wrapper(*args, **kwargs):
        return test(*args, **kwargs)

    return wrapper


def use(variant):
    variant(abs)
    return repr(variant)


@pytest.mark.parametrize(
    "base",
    [faketools.TestCase, parameterized.TestCase, absltest.TestCase, unittest.TestCase],
)
def test_absl_parameters_on_every_base_class(base, run_unittest):
    runs = []

    class Case(base):
        @two
        def test_plain(self):
            runs.append((use(self.variant), 0))

        @two
        def test_argument(self, variant):
            assert variant is self.variant
            runs.append((use(variant), 1))

        @two
        @parameterized.parameters(2, 3)
        def test_parameters(self, x):
            runs.append((use(self.variant), x))

        @two
        @parameterized.named_parameters(("a", 4), {"testcase_name": "b", "x": 5})
        def test_named(self, x):
            runs.append((use(self.variant), x))

        @two
        @parameterized.product(variant=[6, 7], y=[0])
        def test_product(self, variant, y):
            runs.append((use(self.variant), variant + y))

    result = run_unittest(Case)
    assert (result.testsRun, result.wasSuccessful()) == (16, True)
    assert sorted(runs) == [(variant, x) for variant in BOTH for x in range(8)]
    assert {
        "test_plain__with_jit",
        "test_parameters_(2)__without_jit",
        "test_named_b__with_jit",
        "test_product_(variant=7, y=0)__with_jit",
    } <= set(names(Case))


def test_names_are_distinct_and_the_same_in_every_process():
    class Case(faketools.TestCase):
        @variants(with_jit=True)
        @parameterized.parameters(use, use)
        def test_f(self, f):
            f(self.variant)

    assert names(Case) == [
        "test_f_(<function use>)__with_jit",
        "test_f_1_(<function use>)__with_jit",
    ]


ARRANGEMENTS = {
    "wrapped outside": lambda test: transparent(two(test)),
    "hidden outside": lambda test: opaque(two(test)),
    "wrapped inside": lambda test: two(transparent(test)),
    "renamed inside": lambda test: two(opaque(test)),
    "patched outside": lambda test: mock.patch("os.getcwd", str)(two(test)),
    "stacked": lambda test: variants(two(test), with_jit=True),
    "parameters outside": lambda test: parameterized.parameters(())(two(test)),
    "renamed under parameters": lambda test: two(
        parameterized.named_parameters(("a",))(opaque(test))
    ),
}


@pytest.mark.parametrize("base", [faketools.TestCase, unittest.TestCase])
@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_each_variant_fails_however_decorators_are_arranged(
    base, arrangement, run_unittest
):
    def test_fails(self):
        self.fail(use(self.variant))

    case = type(base)(
        "Case", (base,), {"test_it": ARRANGEMENTS[arrangement](test_fails)}
    )
    result = run_unittest(case)
    if (arrangement, base) == ("parameters outside", unittest.TestCase):
        assert "without having inherited" in result.errors[0][1]
    else:
        assert len(result.failures) == 2
        for (_, text), variant in zip(result.failures, BOTH, strict=True):
            assert f"AssertionError: {variant}" in text


def test_a_mixin(run_unittest):
    runs = []

    class Mixin:
        @two
        def test_plain(self):
            runs.append(use(self.variant))

        @two
        @parameterized.parameters([1])
        def test_parameters(self, _):
            runs.append(use(self.variant))

    class Case(Mixin, faketools.TestCase):
        pass

    assert run_unittest(Case).wasSuccessful()
    assert runs == BOTH * 2


def test_a_fake_outside_keeps_the_tests_apart(run_unittest):
    class Case(faketools.TestCase):
        @faketools.fake_jit()
        @two
        @parameterized.parameters(1, 2)
        def test_it(self, x):
            assert self.variant(float)(x) == x
            assert jax.config.jax_disable_jit

    result = run_unittest(Case)
    assert (result.testsRun, result.wasSuccessful()) == (4, True)


def test_skips_and_expected_failures(run_unittest):
    class Case(faketools.TestCase):
        @two
        @unittest.skip("inside")
        def test_skipped(self):
            self.fail()

        @unittest.expectedFailure
        @two
        def test_expected(self):
            self.fail()

    result = run_unittest(Case)
    assert (len(result.skipped), len(result.expectedFailures)) == (2, 2)


def test_async_tests_are_awaited(run_unittest):
    class Case(unittest.IsolatedAsyncioTestCase):
        @two
        async def test_it(self):
            self.fail(use(self.variant))

    assert len(run_unittest(Case).failures) == 2


@pytest.mark.parametrize("base", [faketools.TestCase, unittest.TestCase])
@pytest.mark.filterwarnings("ignore:It is deprecated to return a value")
def test_an_async_test_that_nothing_awaits_is_an_error(base, run_unittest):
    class Case(base):
        @two
        async def test_it(self):
            use(self.variant)

    class Hidden(unittest.IsolatedAsyncioTestCase):
        @transparent
        @two
        async def test_it(self):
            use(self.variant)

    errors = run_unittest(Case).errors + run_unittest(Hidden).errors
    assert ["nothing awaited it" in text for _, text in errors] == [True] * 3


@pytest.mark.parametrize(
    "skip", [unittest.SkipTest, pytest.skip.Exception, pytest.xfail.Exception]
)
def test_skipping_one_variant_leaves_the_others(skip):
    @two
    def test(then, variant):
        if use(variant) == "with_jit":
            raise skip("not this one")
        then()

    with pytest.raises((ZeroDivisionError, skip)) as caught:
        test(lambda: 1 / 0)
    assert caught.type is ZeroDivisionError
    with pytest.raises(skip, match="not this one"):
        test(lambda: None)


@pytest.mark.parametrize("base", [faketools.TestCase, unittest.TestCase])
def test_tests_from_a_factory_do_not_hide_one_another(base, run_unittest):
    runs = []

    def made(label):
        @two
        def test(self):
            runs.append((label, use(self.variant)))

        return test

    class Base(base):
        test_a = made("a")

    class Case(Base):
        test_b = made("b")

    assert run_unittest(Case).wasSuccessful()
    assert runs == [(label, variant) for label in "ab" for variant in BOTH]


def test_a_numbered_test_does_not_replace_another(run_unittest):
    class Case(unittest.TestCase):
        @two
        @opaque
        def test_a(self):
            use(self.variant)

        def test_a1(self):
            self.fail()

    result = run_unittest(Case)
    assert (result.testsRun, len(result.failures)) == (3, 1)


def test_a_variant_that_goes_unused_is_an_error(run_unittest):
    class Case(faketools.TestCase):
        @two
        @parameterized.parameters(True, False)
        def test_it(self, uses):
            if uses:
                use(self.variant)

        def test_undecorated(self):
            with self.assertRaisesRegex(RuntimeError, "self.variant is not defined"):
                self.variant(abs)

    errors = run_unittest(Case).errors
    assert ["(False)" in str(test) for test, _ in errors] == [True, True]
    assert "never calls self.variant" in errors[0][1]


@pytest.mark.parametrize(
    ("decorator", "expected"),
    [
        (all_variants, [*BOTH, "with_device", "without_device", "with_pmap"]),
        (all_variants(with_jit=False, with_device=False, with_pmap=False),
         ["without_jit", "without_device"]),
        (lambda test: variants(with_device=True)(two(test)), [*BOTH, "with_device"]),
        (lambda test: variants(test, True), ["with_jit"]),
    ],
)  # fmt: skip
def test_ways_to_choose(decorator, expected):
    runs = []
    decorator(lambda variant: runs.append(use(variant)))()
    assert runs == expected


def test_a_direct_call_names_the_variant_that_failed():
    with pytest.raises(jax.errors.ConcretizationTypeError) as caught:
        two(lambda variant: variant(float)(1.0))()
    assert "in the variant with_jit" in caught.value.__notes__


def yielding(variant):
    yield variant


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: variants(use), ValueError, "No variants selected for use"),
        (lambda: variants()(use), ValueError, "No variants selected"),
        (lambda: variants(True), TypeError, "options need names"),
        (lambda: variants(with_jitt=True), TypeError, "with_jitt"),
        (lambda: variants(with_jit="no"), TypeError, "True or False"),
        (lambda: two(unittest.TestCase), TypeError, "function or method"),
        (lambda: two(staticmethod(use)), TypeError, "below @staticmethod"),
        (lambda: two(yielding), TypeError, "would never run"),
        (lambda: two([]), ValueError, "empty"),
        (lambda: two(transparent(two(use))), TypeError, "between two @variants"),
        (lambda: params_product([1, 2]), TypeError, r"such as \(1,\)"),
        (lambda: params_product([(1,)], named=True), TypeError, "its name"),
    ],
)
def test_misuse_is_refused(misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


def test_params_product():
    assert params_product([(1,), (2,)], iter([[3, 4]])) == [(1, 3, 4), (2, 3, 4)]
    assert params_product([("a", 1), ("b", 2)], [("c", 3, 4)], named=True) == [
        ("a_c", 1, 3, 4),
        ("b_c", 2, 3, 4),
    ]


def test_variant_types():
    assert str(faketools.ChexVariantType(5)) == "_with_pmap"


FAILING = """
import functools
from unittest import mock
from hypothesis import given, strategies
two = faketools.variants(with_jit=True, without_jit=True)

@two
def test_no_argument():
    assert False

@two
def test_argument(variant, tmp_path):
    assert False

@two
def test_default(variant=None, **unused):
    assert variant is None

@two
def test_unused(variant):
    pass

@pytest.mark.parametrize("x", [1])
@faketools.variants(with_jit=True)
@pytest.mark.parametrize("y", [2])
@faketools.variants(without_jit=True)
@pytest.mark.parametrize("z", [3])
def test_parametrized(x, variant, y, z):
    assert x + y != z

@faketools.fake_jit()
@two
def test_under_a_fake(variant):
    assert not jax.config.jax_disable_jit

@mock.patch("os.getlogin")
@two
def test_patched(getlogin, variant):
    assert not isinstance(getlogin, mock.Mock)

@two
@given(x=strategies.just(1))
def test_hypothesis(variant, x):
    assert not x

class TestPlain:
    @two
    def test_attribute(self, tmp_path):
        assert not self.variant

    @two
    def test_argument(self, variant):
        assert self.variant is not variant

    @staticmethod
    @two
    def test_static(variant):
        assert False

    @two
    @parameterized.parameters([1])
    def test_absl_parameters(self, x):
        assert not self.variant

class TestInherited(TestPlain):
    pass

class AbslTest(parameterized.TestCase):
    @two
    @parameterized.named_parameters(("one", 1))
    def test_it(self, x):
        assert not self.variant
"""


@pytest.mark.parametrize("plugin", [True, False])
def test_pytest_sees_each_variant_fail(run_pytest, plugin):
    result = run_pytest(FAILING, "--tb=line", "-rf", plugin=plugin)
    result.assert_outcomes(failed=2 * 17)
    messages = [each.longrepr.reprcrash.message for each in result.reprec.getfailures()]
    unexpected = [text for text in messages if not text.lower().startswith("assert")]
    assert ["never calls" in text for text in unexpected] == [True, True]
    result.stdout.fnmatch_lines(["FAILED *::test_argument[[]without_jit[]]*"])


@pytest.mark.parametrize(
    "decorators",
    [("parameterized.parameters([1])", "two"), ("Object", "two"), ("two", "Object")],
)
def test_what_pytest_would_leave_out_is_an_error(run_pytest, decorators):
    source = f"""
    two = faketools.variants(with_jit=True, without_jit=True)

    class Object:
        def __init__(self, test):
            self.test = test

        def __call__(self, *args):
            self.test(*args)

    class Test:
        @{decorators[0]}
        @{decorators[1]}
        def test_it(self, x=1):
            assert False
    """
    result = run_pytest(source, "-W", "ignore")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["test_it has variants, but a decorator*"])


def test_marks_reach_each_variant(run_pytest):
    source = """
    two = faketools.variants(with_jit=True, without_jit=True)

    class Test(faketools.TestCase):
        @pytest.mark.fake_jit
        @two
        @parameterized.parameters([1])
        @pytest.mark.fake_devices(3)
        def test_it(self, x):
            assert self.variant(float)(x) == x
            assert jax.config.jax_disable_jit and jax.device_count() == 3

    @two
    @pytest.mark.skip
    def test_skipped():
        assert False
    """
    run_pytest(source).assert_outcomes(passed=2, skipped=2)


def test_an_async_function_is_async_to_pytests_plugins(run_pytest, pytester):
    pytester.makeconftest("""
        import asyncio, inspect

        def pytest_pyfunc_call(pyfuncitem):
            assert inspect.iscoroutinefunction(pyfuncitem.obj)
            asyncio.run(pyfuncitem.obj(**pyfuncitem.funcargs))
            return True
    """)
    source = """
    @faketools.variants(with_jit=True, without_jit=True)
    async def test_it(variant):
        variant(float)(1.0)
    """
    run_pytest(source).assert_outcomes(passed=1, failed=1)
