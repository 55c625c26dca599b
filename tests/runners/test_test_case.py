import jax
import jax.numpy as jnp
from absl.testing import parameterized

import faketools


def fail_later():
    faketools.chexify(jax.jit(faketools.assert_tree_all_finite))(jnp.float32("nan"))


def failures(result):
    assert not result.errors
    return {test.id().rpartition(".")[2]: text for test, text in result.failures}


def test_a_leak_fails_its_own_test_and_is_stopped(run_unittest):
    class Case(faketools.TestCase):
        def setUp(self):
            pass

        def test_a_leaks(self):
            faketools.fake_jit().start()
            faketools.fake_devices(3).start()

        def test_b_is_clean(self):
            assert not jax.config.jax_disable_jit and jax.device_count() == 1

    ((name, text),) = failures(run_unittest(Case)).items()
    assert name == "test_a_leaks"
    assert "left 2 fakes running" in text
    assert f"fake_devices(3)  started at {__file__}:" in text


def test_a_leak_is_stopped_when_set_up_fails(run_unittest):
    class Case(faketools.TestCase):
        def setUp(self):
            faketools.fake_jit().start()
            self.fail()

        def test_it(self):
            pass

    run_unittest(Case)
    assert not jax.config.jax_disable_jit


def test_fakes_that_are_stopped_in_time_are_not_leaks(run_unittest):
    @faketools.fake_pmap()
    class Case(faketools.TestCase, parameterized.TestCase):
        @classmethod
        def setUpClass(cls):
            super().setUpClass()
            cls.enter_context(faketools.fake_devices(3))

        def setUp(self):
            super().setUp()
            self.enter_context(faketools.fake_jit())
            self.fake = faketools.fake_jit().start()

        def tearDown(self):
            self.fake.stop()

        @parameterized.parameters(1, 2)
        def test_it(self, _):
            self.addCleanup(faketools.fake_jit().start().stop)
            assert jax.device_count() == 3

    result = run_unittest(Case)
    assert (result.testsRun, failures(result)) == (2, {})


def test_an_uncollected_failure_fails_its_own_test(run_unittest):
    class Case(faketools.TestCase):
        def test_a_fails(self):
            fail_later()

        def test_b_passes(self):
            pass

        def test_c_fails_and_leaks(self):
            fail_later()
            faketools.fake_jit().start()

    found = failures(run_unittest(Case))
    assert list(found) == ["test_a_fails", "test_c_fails_and_leaks"]
    assert all("assert_tree_all_finite" in text for text in found.values())
    assert "left a fake running" in found["test_c_fails_and_leaks"]


def test_trace_counters_start_afresh(run_unittest):
    once = jax.jit(faketools.assert_max_traces(lambda x: x, n=1))

    class Case(faketools.TestCase):
        @parameterized.parameters(1, 2)
        def test_one_trace(self, size):
            once(jnp.ones(size))

        def test_two_traces(self):
            once(jnp.ones(3))
            once(jnp.ones(4))

    assert list(failures(run_unittest(Case))) == ["test_two_traces"]
    Case("test_one_trace0").debug()
