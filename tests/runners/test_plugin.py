import jax
import pytest
from support import run_code

from faketools._util.lifecycle import running_fakes

FAIL_LATER = """
    def fail_later():
        check = faketools.chexify(jax.jit(faketools.assert_tree_all_finite))
        check(jnp.float32("nan"))
"""


def reported(result, outcome):
    lines = (line for line in result.outlines if line.startswith(f"{outcome} "))
    return [line.split()[1].rpartition("::")[2] for line in lines]


def test_markers_cover_function_fixtures_and_no_wider_ones(run_pytest):
    source = """
    def state():
        return pmap_is_faked(), jax.config.jax_disable_jit, jax.device_count()

    REAL, FAKE = (False, False, 1), (True, True, 3)

    @pytest.fixture(scope="class")
    def wide():
        assert state() == REAL
        yield
        assert state() == REAL

    @pytest.fixture
    def narrow():
        assert state() == FAKE
        yield
        assert state() == FAKE

    @pytest.mark.fake_pmap
    @pytest.mark.fake_jit
    @pytest.mark.fake_devices(3)
    class TestMarked:
        @pytest.fixture(autouse=True)
        def automatic(self):
            assert state()[:2] == FAKE[:2]

        def test_with_fixtures(self, narrow, wide):
            assert state() == FAKE

        @pytest.mark.fake_jit(enable_patching=True)
        @pytest.mark.fake_devices(n=4)
        def test_the_closest_marker_counts(self):
            assert state() == (True, True, 4)

    @pytest.mark.fake_jit
    def test_without_fixtures():
        assert jax.config.jax_disable_jit

    @pytest.mark.parametrize(
        "n", [1, pytest.param(3, marks=pytest.mark.fake_devices(3))]
    )
    def test_one_case(n):
        assert jax.device_count() == n

    @pytest.mark.fake_devices(3)
    class Test(unittest.TestCase):
        def setUp(self):
            self.count = jax.device_count()

        def test_set_up(self):
            assert self.count == 3

    @pytest.mark.fake_jit
    @pytest.mark.xfail(strict=True)
    def test_fails():
        assert False

    def test_afterwards():
        assert state() == REAL
    """
    run_pytest(source).assert_outcomes(passed=7, xfailed=1)


def test_the_closest_marker_counts_in_subclasses_and_parameters(run_pytest):
    source = """
    pytestmark = pytest.mark.fake_devices(5)
    def case(n): return pytest.param(n, marks=pytest.mark.fake_devices(n))

    @pytest.mark.fake_pod("no such pod")
    @pytest.mark.fake_jit
    class Base:
        def test_it(self):
            assert jax.device_count() == 3 and not jax.config.jax_disable_jit

    @pytest.mark.fake_devices(3)
    @pytest.mark.fake_jit(False)
    class TestChild(Base): pass

    class TestGrandchild(TestChild):
        pytestmark = pytest.mark.fake_pmap

    @pytest.mark.fake_devices(2)
    @pytest.mark.parametrize("n", [2, case(4)])
    def test_parameter(n): assert jax.device_count() == n

    @pytest.fixture(params=[case(4)])
    def count(request): return request.param

    @pytest.mark.fake_pod("no such pod")
    def test_parameter_of_a_fixture(count): assert jax.device_count() == count

    @pytest.mark.fake_pod("no such pod")
    @pytest.mark.fake_devices(2)
    def test_two_in_one_place(): pass
    """
    result = run_pytest(source)
    result.assert_outcomes(passed=5, errors=1)
    result.stdout.fnmatch_lines(["*fake_devices and fake_pod each provide*"])


def test_wrong_markers_are_errors_of_their_own_tests(run_pytest):
    source = """
    @pytest.mark.fake_devices
    def test_no_count(tmp_path): pass

    @pytest.mark.fake_devices(0)
    def test_zero(): pass

    @pytest.mark.fake_pmap(jit=False)
    def test_misspelt(): pass

    def test_fine(tmp_path): pass
    """
    result = run_pytest(source)
    result.assert_outcomes(errors=3, passed=1)
    result.stdout.fnmatch_lines(["@pytest.mark.fake_devices has wrong*from 1 to 2048*"])


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="Needs lockstep.")
@pytest.mark.parametrize(
    ("marks", "options"),
    [
        ("[pytest.mark.lockstep]", []),
        ("[pytest.mark.lockstep, pytest.mark.fake_pmap]", []),
        ("[pytest.mark.lockstep]", ["--fake-pmap"]),
        ("[pytest.mark.fake_pmap]", ["--lockstep"]),
        ("[]", ["--lockstep", "--fake-pmap"]),
        ("[]", ["-o", "lockstep=true"]),
    ],
)
def test_lockstep_goes_before_fake_pmap(run_pytest, marks, options):
    source = f"""
    pytestmark = {marks}

    def test_it():
        seen = []
        jax.pmap(lambda x: seen.append(int(x)))(np.arange(3))
        assert seen == [0, 1, 2]
    """
    run_pytest(source, *options).assert_outcomes(passed=1)


UNEDITED = """
    import conftest
    at_import = pmap_is_faked(), jax.config.jax_disable_jit, jax.device_count()

    def test_it():
        assert conftest.count == jax.device_count() == 3
        assert at_import == (True, True, 3) and pmap_is_faked()
"""


@pytest.mark.parametrize("as_ini", [False, True])
def test_options_cover_imports_and_end_with_the_run(run_pytest, pytester, as_ini):
    pytester.makeconftest("import jax; count = jax.device_count()")
    options = ["--fake-devices=3"]
    if as_ini:
        pytester.makeini("[pytest]\nfake_pmap=true\nfake_jit=true\nfake_devices=2")
    else:
        options += ["--fake-pmap", "--fake-jit"]
    result = run_pytest(UNEDITED, *options)
    result.assert_outcomes(passed=1)
    assert "faketools: fake_devices(3), fake_jit, fake_pmap" in result.outlines
    assert not running_fakes()


@pytest.mark.parametrize("value", ["3", '"3"'])
def test_pyproject(run_pytest, pytester, value):
    pytester.makepyprojecttoml(f"[tool.pytest.ini_options]\nfake_devices = {value}")
    run_pytest("def test(): assert jax.device_count() == 3").assert_outcomes(passed=1)


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="[tool.pytest] is new in 9")
def test_native_toml(run_pytest, pytester):
    pytester.makepyprojecttoml("[tool.pytest]\nfake_devices = 3\nfake_jit = true")
    run_pytest("def test(): assert jax.device_count() == 3").assert_outcomes(passed=1)


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="Needs fake_mesh.")
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("", ["--slices", "2", "--fake-mesh=8"]),
        ("fake_mesh = 8\nfaketools_slices = 4", ["--slices=2"]),
        ("fake_mesh = 8\nfaketools_slices = 2", []),
        (
            "fake_pod = 'v5e-8'\nfaketools_slices = 2\nfaketools_read_as = 0",
            ["--fake-mesh=8"],
        ),
    ],
)
def test_keywords_of_a_fake(run_pytest, pytester, settings, options):
    pytester.makepyprojecttoml(f"[tool.pytest]\n{settings}")
    source = "def test(): assert jax.devices()[-1].slice_index == 1"
    result = run_pytest(source, *options)
    result.assert_outcomes(passed=1)
    assert "faketools: fake_mesh(8, slices=2)" in result.outlines


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="Needs fake_mesh.")
def test_a_mesh_by_the_name_of_a_pod(run_pytest, pytester):
    source = """
    def test_run(): assert (jax.default_backend(), jax.device_count()) == ("tpu", 8)

    @pytest.mark.fake_mesh("v5e-4", slices=3)
    def test_marker(): assert jax.device_count() == 12
    """
    run_pytest(source, "--fake-mesh=v5e-8").assert_outcomes(passed=2)
    pytester.makepyprojecttoml("[tool.pytest]\nfake_mesh = 'v5e-8'")
    run_pytest(source).assert_outcomes(passed=2)


def test_a_project_keeps_an_option_that_is_spelt_like_a_keyword(run_pytest, pytester):
    pytester.makeconftest(
        "def pytest_addoption(parser): parser.addoption('--compiler')"
    )
    source = "def test(pytestconfig): assert pytestconfig.option.compiler == 'gcc'"
    run_pytest(source, "--compiler=gcc", "--fake-jit").assert_outcomes(passed=1)


def test_loaded_by_a_conftest(run_pytest, pytester):
    pytester.makeconftest("pytest_plugins = ['faketools.pytest_plugin']")
    source = "def test(): assert jax.config.jax_disable_jit"
    run_pytest(source, "--fake-jit", plugin=False).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--fake-devices=0", "from 1 to 2048"),
        ("--fake-devices=2049", "from 1 to 2048"),
        ("--fake-devices=many", "must be an integer"),
        ("--fake-devices=", "must be an integer"),
        ("--override-ini=fake_devices=1.5", "fake_devices"),
        ("--override-ini=fake_jit=perhaps", "fake_jit"),
        ("--override-ini=faketools_compiler=cpu", "faketools_compiler needs fake_pod"),
        ("--slices=2", "--slices"),
    ],
)
def test_a_wrong_option_is_a_usage_error(run_pytest, option, message):
    result = run_pytest("def test(): pass", option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert message in result.stderr.str()


def test_a_leak_is_stopped_and_reported_at_its_test(run_pytest):
    source = """
    @pytest.fixture
    def leaky():
        faketools.fake_jit().start()

    @pytest.fixture
    def tidy():
        with faketools.fake_jit():
            yield

    def test_leaks():
        faketools.fake_pmap().start()

    def test_fixture_leaks(leaky): pass

    @pytest.mark.fake_jit
    def test_leaks_under_a_marker():
        faketools.fake_jit().start()

    def test_tidy(tidy): pass

    def test_afterwards():
        assert not pmap_is_faked() and not jax.config.jax_disable_jit
    """
    result = run_pytest(source)
    result.assert_outcomes(passed=5, errors=3)
    assert reported(result, "ERROR") == [
        "test_leaks",
        "test_fixture_leaks",
        "test_leaks_under_a_marker",
    ]
    result.stdout.fnmatch_lines(["*fake_pmap()  started at *test_inner.py:*"])


def test_fakes_of_wider_scopes_are_not_leaks(run_pytest):
    source = """
    def setUpModule():
        global devices
        devices = faketools.fake_devices(3).start()

    def tearDownModule():
        assert jax.device_count() == 3
        devices.stop()

    @pytest.fixture(scope="class")
    def jit_off():
        with faketools.fake_jit():
            yield

    class TestLate:
        def test_asks(self, request):
            request.getfixturevalue("jit_off")

        def test_still_on(self):
            assert jax.config.jax_disable_jit and jax.device_count() == 3

    class Test(faketools.TestCase):
        @classmethod
        def setUpClass(cls):
            cls.addClassCleanup(faketools.fake_pmap().start().stop)

        @parameterized.parameters(1, 2)
        def test_it(self, _):
            assert pmap_is_faked() and not jax.config.jax_disable_jit
    """
    run_pytest(source).assert_outcomes(passed=4, warnings=0)


def test_a_fake_does_not_outlive_the_scope_that_started_it(run_pytest):
    source = """
    class TestLeaky:
        @classmethod
        def setup_class(cls):
            faketools.fake_jit().start()

        def test_it(self):
            assert jax.config.jax_disable_jit

    def test_afterwards():
        assert not jax.config.jax_disable_jit
    """
    result = run_pytest(source, "-Wdefault")
    result.assert_outcomes(passed=2, warnings=1)
    result.stdout.fnmatch_lines(["*set-up of a class*TestLeaky*left a fake running*"])


def test_pdb_putting_off_tear_down_makes_no_leak(run_pytest):
    source = """
    class Test(faketools.TestCase):
        def setUp(self):
            self.fake = faketools.fake_jit().start()

        def tearDown(self):
            self.fake.stop()

        def test_it(self): pass
    """
    run_pytest(source, "--pdb").assert_outcomes(passed=1)


def test_an_uncollected_failure_belongs_to_its_test(run_pytest):
    source = """
    @pytest.fixture
    def bad_ending():
        yield
        fail_later()

    @pytest.fixture(scope="class")
    def bad_wide_ending():
        yield
        fail_later()

    def test_fails(): fail_later()
    def test_passes(): pass
    def test_fixture(bad_ending): pass

    def test_skips():
        fail_later()
        pytest.skip()

    class TestWide:
        def test_wide(self, bad_wide_ending): pass

    class Test(unittest.TestCase):
        def test_unittest(self): fail_later()

        def test_unittest_skips(self):
            fail_later()
            self.skipTest("too late")

    def test_last(): pass
    """
    result = run_pytest(FAIL_LATER + source)
    assert reported(result, "FAILED") == ["test_fails", "test_unittest"]
    assert reported(result, "ERROR") == [
        "test_fixture",
        "test_skips",
        "test_wide",
        "test_unittest_skips",
    ]
    assert "assert_tree_all_finite" in result.stdout.str()


def test_an_uncollected_failure_of_an_import_fails_collection(run_pytest):
    result = run_pytest(f"{FAIL_LATER}\n    fail_later()\n    def test(): pass")
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*ERROR collecting*", "*assert_tree_all_finite*"])


def test_trace_counters_start_afresh(run_pytest):
    source = """
    once = jax.jit(faketools.assert_max_traces(lambda x: x, n=1))

    @pytest.mark.parametrize("sizes", [[1], [2], [3, 4]])
    def test_it(sizes):
        for size in sizes:
            once(np.ones(size))
    """
    run_pytest(source).assert_outcomes(passed=2, failed=1)


def test_an_unrelated_project_sees_nothing_of_it(pytester):
    pytester.makepyfile("""
        import sys

        def test_it(request, pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("faketools")
            assert not {"jax", "numpy", "absl.testing"} & sys.modules.keys()
            assert set(request.fixturenames) == {"request", "pytestconfig"}
            assert "_util.after_import" not in repr(sys.meta_path)
    """)
    result = pytester.runpytest_subprocess(
        "-pno:randomly", "-pno:hypothesispytest", "-pno:jaxtyping"
    )
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("faketools:*")


@pytest.mark.slow
def test_xdist_in_random_order_with_the_suites_own_environment(pytester):
    pytester.makeconftest("import os; os.environ['JAX_ENABLE_X64'] = '1'")
    pytester.makepyfile("""
        import jax, pytest, faketools
        from absl.testing import parameterized

        at_import = jax.device_count()

        @pytest.mark.parametrize("_", range(6))
        def test_clean(_):
            assert at_import == jax.device_count() == 3
            assert jax.config.jax_enable_x64 and not jax.config.jax_disable_jit

        def test_leaks():
            faketools.fake_jit().start()

        @pytest.mark.fake_devices(2)
        @faketools.variants(with_device=True, without_jit=True)
        def test_marked(variant):
            assert variant(jax.device_count)() == 2

        class Test(faketools.TestCase):
            @faketools.variants(without_jit=True)
            @parameterized.parameters(lambda: 1, lambda: 1)
            def test_addresses(self, f):
                assert self.variant(f)() == 1
    """)
    result = pytester.runpytest_subprocess("-n2", "--fake-devices=3", timeout=200)
    result.assert_outcomes(passed=11, errors=1)
    assert reported(result, "ERROR") == ["test_leaks"]
    result.stdout.fnmatch_lines(["Using --randomly-seed=*"])
    assert "faketools: fake_devices(3)" in result.outlines


def test_fakes_start_when_one_of_our_modules_is_first_to_import_jax():
    run_code("""
        import sys
        from faketools._runners.run_wide_fakes import RunFakes

        RunFakes().choose({"fake_jit": True, "fake_pmap": True})
        assert "jax" not in sys.modules
        from faketools import fake_pmap

        jax = sys.modules["jax"]
        assert jax.config.jax_disable_jit
        importers = [*sys.meta_path, jax.__loader__, jax.__spec__.loader]
        assert "_util.after_import" not in repr(importers)
    """)
