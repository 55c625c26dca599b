"""`fake_precision`: products are as coarse on a CPU as on an accelerator."""

from faketools._precision.hardware import MODELS
from faketools._precision.rounding import rounding_everywhere
from faketools._util.arguments import platform_name
from faketools._util.lifecycle import Fake, PlainFake, pickled_as_its_call


@pickled_as_its_call
def fake_precision(hardware: str) -> PlainFake:
    """Rounds the operands of products and convolutions as an accelerator does.

    A CPU multiplies float32 exactly, so a test with a tight tolerance can pass on a
    laptop and fail on the pod. Under this fake it fails on the laptop too. It acts
    forward and backward, jitted or not, and under the other fakes, and it honours
    `precision=` and `jax.default_matmul_precision`. It models the rounding of the
    operands, and is not bit-exact.

    Args:
        hardware: `"tpu"` rounds to bfloat16 by default, and `"gpu"` or `"cuda"` to
            TensorFloat-32. The letter case does not matter.

    Returns:
        A fake, to use in a `with` block or as a decorator.

    Raises:
        ValueError: `hardware` is neither of those.

    Example:
        >>> x = (1 + 2**-9) * jnp.eye(128)
        >>> with faketools.fake_precision("tpu"):
        ...     print((x @ jnp.eye(128))[0, 0])
        ...     print(jnp.dot(x, jnp.eye(128), precision="highest")[0, 0])
        1.0
        1.0019531
    """
    platform = platform_name(hardware)
    if platform not in MODELS:
        raise ValueError(
            f"fake_precision: hardware must be 'tpu' or 'gpu', got {hardware!r}."
        )
    return Fake(f"fake_precision({platform!r})", lambda: rounding_everywhere(platform))
