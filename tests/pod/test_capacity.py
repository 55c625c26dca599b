import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from faketools._hardware.memory import gpu_memory_fraction

FRACTION, ALLOCATOR = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_ALLOCATOR"
POLICY = "--xla_gpu_memory_fraction_policy"


@pytest.fixture
def share(monkeypatch):
    def with_environment(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return gpu_memory_fraction()

    return with_environment


def test_the_default_is_the_installed_jaxs():
    grows = "memory_fraction_policy" in generate_pjrt_gpu_plugin_options()
    assert gpu_memory_fraction() == (1 if grows else 0.75)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({FRACTION: ".9"}, 0.9),
        ({"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.5"}, 0.5),
        ({FRACTION: "4"}, 1),
        ({FRACTION: "4", "TF_FORCE_UNIFIED_MEMORY": "1"}, 4),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}, 0.75),
        ({ALLOCATOR: "Platform", FRACTION: "0.5"}, 1),
        ({ALLOCATOR: "cuda_async"}, 0.75),
        ({"XLA_FLAGS": f"{POLICY}=0.5-0.85"}, 0.85),
        ({"XLA_FLAGS": f"{POLICY}=0.5 {POLICY}=0.6+"}, 1),
        ({"XLA_FLAGS": "--xla_gpu_enable_nccl_user_buffers_in_default_space"}, 0.75),
        ({"XLA_FLAGS": "--xla_gpu_enable_allocator_spatial_partitioning=false"}, 0.75),
    ],
)
def test_settings_change_the_share(share, variables, expected):
    assert share(variables) == expected


@pytest.mark.parametrize("text", ["90%", "0.75+", "0", "-1", "nan", "inf"])
def test_a_fraction_that_cannot_be_read_is_named(share, text):
    with pytest.raises(ValueError, match=f"{FRACTION}='.+' cannot be read"):
        share({FRACTION: text})


def test_a_policy_that_cannot_be_read_is_named(share):
    with pytest.raises(ValueError, match="policy=0.9-0.5 in XLA_FLAGS cannot be read"):
        share({"XLA_FLAGS": f"{POLICY}=0.9-0.5"})
