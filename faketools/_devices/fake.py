"""`fake_devices`: real CPU devices, as many as a test asks for, at any time."""

import contextlib
import threading

import jax
from absl import flags

from faketools._hardware.devices import hardware_of
from faketools._hosts.worker import on_a_host
from faketools._jax.hooks.devices import (
    BACKEND,
    Backend,
    backends_started,
    pooled_clients,
)
from faketools._replace_chex import note_cpu_count
from faketools._util.arguments import MAX_DEVICES, N_CPU_DEVICES_FLAG, checked_count
from faketools._util.lifecycle import Fake, PlainFake, pickled_as_its_call

_lock = threading.RLock()
_lasting = contextlib.ExitStack()


@pickled_as_its_call
def fake_devices(n: int) -> PlainFake:
    """Gives JAX `n` real CPU devices, and puts the old devices back afterwards.

    It works after JAX has started, too. Meshes, `shard_map`, sharded `jit` and real
    `pmap` run unchanged. Devices belong to the process, so all threads see them.

    Args:
        n: How many devices, from 1 to 2048. For more, use `fake_mesh`.

    Returns:
        A fake, to use in a `with` block or as a decorator.

    Raises:
        TypeError: `n` is not an integer.
        ValueError: `n` is out of range.

    Example:
        >>> with faketools.fake_devices(4):
        ...     mesh = jax.make_mesh((4,), ("rows",))
        ...     x = jax.device_put(np.arange(8), jax.NamedSharding(mesh, jax.P("rows")))
        ...     print(x.addressable_shards[3].data)
        [6 7]
    """
    count = checked_count("fake_devices", "n", n, MAX_DEVICES)

    def activate() -> contextlib.AbstractContextManager[None]:
        [client] = pooled_clients(count, "plain")
        return BACKEND.on(Backend(client, client))

    return Fake(f"fake_devices({count})", activate)


def set_n_cpu_devices(n: int | None = None) -> None:
    """Gives JAX `n` CPU devices from now on, however late it is called.

    An accelerator, if there is one, stays the default backend. On a host of
    `run_on_hosts`, which imports test modules again, it does nothing. Nor does it under
    `fake_mesh` or `fake_pod`, so that a program which calls it still runs on those.

    Args:
        n: How many devices, from 1 to 2048. None reads `--faketools_n_cpu_devices`.

    Raises:
        TypeError: `n` is not an integer.
        ValueError: `n` is out of range.

    Example:
        >>> faketools.set_n_cpu_devices(3)
        >>> jax.device_count()
        3
        >>> faketools.set_n_cpu_devices(1)
    """
    if n is None:
        # pytest never parses absl's flags, and an unparsed flag has its default.
        n = flags.FLAGS[N_CPU_DEVICES_FLAG].value
    count = checked_count("set_n_cpu_devices", "n", n, MAX_DEVICES)
    if on_a_host() or _stand_ins_are_on():
        return
    note_cpu_count(count)
    with _lock:
        _lasting.close()
        if not backends_started():
            jax.config.update("jax_num_cpu_devices", count)
        elif BACKEND.settings() or jax.local_device_count("cpu") != count:
            [client] = pooled_clients(count, "plain")
            default = client if jax.default_backend() == "cpu" else None
            _lasting.enter_context(BACKEND.on(Backend(client, default)))


def _stand_ins_are_on() -> bool:
    default = backends[-1].default if (backends := BACKEND.settings()) else None
    return default is not None and (
        default.platform != "cpu" or hardware_of(default) is not None
    )
