"""What code written for chex's dataclasses and variants relies on."""

import copy
import pickle
import sys

import jax
import pytest
from support import run_code

import faketools


@faketools.dataclass(frozen=True)
class Unsorted:
    z: int
    a: int


def test_attributes_keep_the_order_of_the_fields():
    assert list(vars(jax.tree.map(abs, Unsorted(z=1, a=2)))) == ["z", "a"]


def test_state_can_be_read_and_set():
    original, blank = Unsorted(z=1, a=2), Unsorted.__new__(Unsorted)
    blank.__setstate__(original.__getstate__())
    assert blank == original == copy.copy(original) == pickle.loads(pickle.dumps(blank))


def test_a_subclass_of_a_chex_dataclass_builds_itself():
    chex = pytest.importorskip("chex")

    @chex.dataclass
    class Base:
        a: int

    @faketools.dataclass
    class Mine(Base):
        b: int

    mine = Mine.from_tuple((1, 2))
    assert type(mine) is Mine and mine.replace(b=3).to_tuple() == (1, 3)
    assert type(jax.tree.map(abs, mine)) is Mine


def test_a_decorator_above_can_supply_the_only_variant():
    seen = []

    @faketools.variants(with_jit=True)
    @faketools.variants(with_pmap=False)
    def test_it(variant):
        seen.append((str(variant), variant(abs)(-1)))

    test_it()
    assert seen == [("with_jit", 1)]


def test_a_test_that_ends_up_with_no_variant_fails():
    @faketools.variants(with_pmap=False)
    def test_it(variant):
        variant(abs)

    assert not hasattr(test_it, "pytestmark"), "pytest would skip it"
    with pytest.raises(ValueError, match="No variants selected for test_it"):
        test_it()
    with pytest.raises(ValueError, match="No variants selected"):
        type(faketools.TestCase)("Case", (faketools.TestCase,), {"test_it": test_it})


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are not lazy yet.")
def test_annotations_that_cannot_be_evaluated():
    run_code("""
        import faketools, jax, unittest
        from absl.testing import parameterized

        @faketools.dataclass
        class Node:
            value: Missing
            child: Node | None = None

        assert Node.from_tuple((1, Node(value=2))).child.value == 2

        def double(x: Missing, n: Missing = 2) -> Missing:
            return n * x

        # JAX's own jit cannot take such a function.
        @faketools.all_variants(with_jit=False)
        def test_plain(variant: Missing):
            assert variant(double, static_argnums=1)(3, 2) == 6

        test_plain()

        class Case(faketools.TestCase):
            @faketools.variants(with_jit=True)
            @parameterized.parameters(1, 2)
            def test_it(self, x: Missing):
                assert self.variant(abs)(-x) == x

        tests = unittest.TestLoader().loadTestsFromTestCase(Case)
        result = tests.run(unittest.TestResult())
        assert result.testsRun == 2 and result.wasSuccessful()

        counted = faketools.assert_max_traces(double, 1)
        assert jax.jit(lambda x: counted(x))(1) == 2

        def on_a_host(n: Missing = 1) -> Missing:
            return n

        assert faketools.run_on_hosts(on_a_host, hosts=1) == [1]
    """)
