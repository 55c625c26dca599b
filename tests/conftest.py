"""The suite starts from one CPU device, as on a laptop."""

import importlib.metadata
import importlib.util
import os
import re
import signal

import pytest
from hypothesis import HealthCheck, settings

os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "1"
# Compiling is most of the suite's time, and its programs are too small to gain
# from LLVM's optimiser.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
JAX_VERSION = importlib.metadata.version("jax")
if JAX_VERSION.startswith(("0.9.", "0.10.")):
    # These have a second code generator, which saves a quarter of the time.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

# A shell ignores Ctrl-C for a job in the background, and tests of it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

COMPILER_OF_EXTRA = {"tpu": "libtpu", "gpu": "jax_cuda13_plugin"}

pytest_plugins = ["shared_fixtures"]


def has_extra(name):
    return importlib.util.find_spec(COMPILER_OF_EXTRA[name]) is not None


def pytest_collection_modifyitems(items):
    for name in COMPILER_OF_EXTRA:
        if not has_extra(name):
            skip = pytest.mark.skip(f"Needs the [{name}] extra.")
            for item in items:
                if item.get_closest_marker(name):
                    item.add_marker(skip)


def pytest_terminal_summary(terminalreporter, config):
    if missing := [f"[{name}]" for name in COMPILER_OF_EXTRA if not has_extra(name)]:
        terminalreporter.line(
            f"Left out: tests that need {' or '.join(missing)}. "
            "scripts/test-pods runs them."
        )
    if config.option.markexpr == "not slow":
        terminalreporter.line("Left out: slow tests. scripts/test --all runs them.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    """On the minimum JAX, a test is skipped if it reaches a feature that needs more."""
    report = yield
    if (
        call.excinfo
        and JAX_VERSION.startswith("0.9.")
        and re.search(r"faketools\.\w+ needs JAX", str(call.excinfo.value))
    ):
        report.outcome = "skipped"
        report.longrepr = (*report.location[:2], "Needs a newer JAX.")
    return report
