"""The suite starts from one CPU device, as on a laptop."""

import os
import signal

from hypothesis import HealthCheck, settings

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "1"
# Compiling is most of the suite's time, and its programs are too small to gain
# from LLVM's optimiser.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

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

pytest_plugins = ["shared_fixtures"]
