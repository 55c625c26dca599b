"""A Pallas kernel for the tests of what counts as communication."""

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu


def copy_by_dma(shape, receiver, **options):
    """Copies to the device at `receiver()`, or within this one if that is None."""

    def kernel(x, out, sent, received):
        if receiver:
            to = receiver()
            copy = pltpu.make_async_remote_copy(x, out, sent, received, device_id=to)
        else:
            copy = pltpu.make_async_copy(x, out, sent)
        copy.start()
        copy.wait()

    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(shape, "f"),
        scratch_shapes=[pltpu.SemaphoreType.DMA] * 2,
        **options,
    )
