"""`fake_devices`: real CPU devices, as many as a test asks for, at any time."""

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import NamedTuple

import jax
from absl import flags

from faketools._fakes.lifecycle import Fake, PlainFake
from faketools._hosts.worker import on_a_host
from faketools._jax.patches import backends
from faketools._jax.patches.backends import Client
from faketools._replace_chex import note_cpu_count
from faketools._util.arguments import MAX_DEVICES, N_CPU_DEVICES_FLAG, checked_count
from faketools._util.shared_patch import SharedPatch

# A client costs a few threads for each device, and lives while code compiled for it
# is cached. So clients are reused, and there is a limit to how many are kept.
MAX_KEPT_CLIENTS = 16
MAX_KEPT_DEVICES = 4096


class Backend(NamedTuple):
    """JAX's CPU client, and its default one. None leaves the default as it is."""

    cpu: Client
    default: Client | None


BACKEND: SharedPatch[Backend] = SharedPatch(lambda new: backends.clients_in_use(*new))
_lock = threading.RLock()
_clients: dict[tuple[str, int], Client] = {}
_lasting = contextlib.ExitStack()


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


@contextlib.contextmanager
def stand_in_accelerators(count: int) -> Iterator[Backend]:
    """Makes one set of CPU devices the default, and another the CPU backend."""
    # Real colocated Python never runs on these, so JAX has cached none for them.
    backend = Backend(*pooled_clients(count, "colocated", "accelerator"))
    with BACKEND.on(backend):
        yield backend


def set_n_cpu_devices(n: int | None = None) -> None:
    """Gives JAX `n` CPU devices from now on, however late it is called.

    An accelerator, if there is one, stays the default backend. On a host of
    `run_on_hosts`, which imports test modules again, it does nothing.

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
    if on_a_host():
        return
    note_cpu_count(count)
    with _lock:
        _lasting.close()
        if not backends.backends_started():
            jax.config.update("jax_num_cpu_devices", count)
        elif BACKEND.settings() or jax.local_device_count("cpu") != count:
            [client] = pooled_clients(count, "plain")
            default = client if jax.default_backend() == "cpu" else None
            _lasting.enter_context(BACKEND.on(Backend(client, default)))


def pooled_clients(count: int, *roles: str) -> list[Client]:
    """Returns a distinct client with `count` devices for each role."""
    keys = [(role, count) for role in roles]
    with _lock:
        wanted = {*_clients, *keys}
        if len(wanted) > len(_clients) and (
            len(wanted) > MAX_KEPT_CLIENTS
            or sum(count for _, count in wanted) > MAX_KEPT_DEVICES
        ):
            _release_idle_clients()
        for key in keys:
            if key not in _clients:
                _clients[key] = backends.make_cpu_client(count)
        return [_clients[key] for key in keys]


def _release_idle_clients() -> None:
    in_use = [client for backend in BACKEND.settings() for client in backend]
    for key in [key for key, client in _clients.items() if client not in in_use]:
        del _clients[key]
    backends.clear_caches()
    gc.collect()
