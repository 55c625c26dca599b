"""Answers `broadcast_one_to_all` and `assert_equal`, whose other hosts do not exist.

Scripts import these by name, perhaps before the fake starts, so the functions keep
their identity and get other code. The cleaner ways all give some wrong answer:

- `process_allgather` must raise, since a dry run cannot know its result. But it is what
  `assert_equal` calls, and it shares `jax.process_count` with the broadcast.
- `_psum` is the broadcast's own, but it gets arrays on the pod, which have no data if
  they are large. And by then `is_source=False` cannot be told from a source of zeros.
- Replacing the name in every module misses closures, partials and local imports. Those
  would then read `read_as` in place of this host's value.
"""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from faketools._errors import NoDataError
from faketools._jax.hooks.patch import patched
from faketools._jax.names import Names
from faketools._pod import runs
from faketools._pod.known import made_up


@contextlib.contextmanager
def answered_by_this_host() -> Iterator[None]:
    with (
        patched(Names.broadcast_code, _broadcast_one_to_all.__code__),
        patched(Names.assert_equal_code, _assert_equal.__code__),
    ):
        yield


def _assert_equal(in_tree: object, fail_message: str) -> None:
    """The other hosts are taken to do as this one does."""


def _broadcast_one_to_all(in_tree: object, is_source: bool | None) -> object:
    # This code runs with the globals of JAX's module.
    from faketools._pod.between_hosts import broadcast

    return broadcast(in_tree, is_source is None or is_source)


def broadcast(tree: object, is_source: bool) -> object:
    def sent(leaf: object) -> object:
        data = np.asanyarray(leaf)
        if jax.process_count() == 1:
            return data
        # It goes through devices, which narrow 64-bit types and take no text.
        dtype = jax.typeof(np.asarray(data)).dtype
        if is_source:
            return data.astype(dtype)
        run = runs.current()
        if run is None or run.read_as is None:
            raise NoDataError(
                "broadcast_one_to_all with is_source=False reads another host's data, "
                "but fake_pod runs only host 0. Test it with run_on_hosts."
            )
        return made_up.filled(run.read_as, data.shape, dtype)

    return jax.tree.map(sent, tree)
