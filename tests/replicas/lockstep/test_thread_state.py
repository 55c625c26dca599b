"""Thread-local state behaves as if the body had run once, in the calling thread."""

import collections
import contextvars
import dataclasses
import gc
import random
import threading
from unittest import mock

import jax
import numpy as np
import pytest
from jax import P, lax

import faketools

pytestmark = pytest.mark.lockstep


def run(body):
    """Calls `body` in three replicas. It gets a function that lets the others run."""
    jax.pmap(lambda v: body(lambda: lax.psum(v, "i")), "i")(np.ones(3))


@dataclasses.dataclass
class Counter:
    count: int = 0


@dataclasses.dataclass(slots=True)
class SlottedCounter:
    count: int = 0


class Context(threading.local):
    def __init__(self):
        self.stack = []


def test_replicas_start_from_the_callers_state_and_the_first_writes_back():
    local, seen = threading.local(), []
    local.mode, local.dropped = "train", True

    def body(_):
        seen.append((local.mode, local.dropped))
        local.mode = f"set by {len(seen)}"
        del local.dropped

    run(body)
    assert seen == [("train", True)] * 3
    assert vars(local) == {"mode": "set by 1"}


@pytest.mark.parametrize("kind", [Counter, SlottedCounter])
def test_objects_keep_their_identity_and_each_replica_changes_its_own(kind):
    context, counter, seen = Context(), kind(10), []
    context.stack.append(("frame", {"counters": collections.deque([counter])}))

    def body(wait):
        assert context.stack[0][1]["counters"][0] is counter
        counter.count += 1
        context.stack.append(len(seen))
        seen.append(None)
        wait()
        counter.count += 1
        wait()
        seen.append((counter.count, context.stack.pop()))

    run(body)
    assert seen[3:] == [(12, 0), (12, 1), (12, 2)]
    assert (counter.count, len(context.stack)) == (12, 1)


@pytest.mark.parametrize(
    "make", [dict, collections.OrderedDict, collections.Counter, set]
)
def test_containers_are_changed_once(make):
    local = threading.local()
    local.names = names = make()

    def body(wait):
        assert "layer" not in names
        names.update({"layer": 1})
        wait()
        assert list(names) == ["layer"]

    run(body)
    assert list(names) == ["layer"]


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (random.Random, lambda state: state.random()),
        (np.random.RandomState, lambda state: state.random()),
        (np.random.default_rng, lambda state: state.random()),
        (lambda _: np.zeros(1), lambda state: np.add(state, 1, out=state).item()),
    ],
)
def test_generators_and_small_arrays_advance_once(make, draw):
    local, twin, seen = threading.local(), make(0), []
    local.state = make(0)
    run(lambda wait: seen.append((draw(local.state), wait(), draw(local.state))[::2]))
    assert seen == [(draw(twin), draw(twin))] * 3
    assert draw(local.state) == draw(twin)


def test_an_object_that_threads_share_keeps_every_change():
    local, log = threading.local(), Counter()
    local.log, log.lock = log, threading.Lock()
    run(lambda _: setattr(log, "count", log.count + 1))
    assert log.count == 3


def test_state_that_is_first_made_in_the_body_is_written_back():
    made = []
    run(lambda _: made.append(Context()) or made[0].stack.append(len(made)))
    assert made[0].stack == [1]


def test_context_variables_are_read_and_written():
    variable = contextvars.ContextVar("steps", default=0)
    variable.set(5)
    run(lambda _: variable.set(variable.get() + 1) and None)
    assert variable.get() == 6


def test_a_failure_leaves_the_state_unwound():
    context = Context()

    def body(v):
        context.stack.append("entered")
        try:
            return lax.psum(v, "i") if v < 2 else 1 / 0
        finally:
            assert context.stack.pop() == "entered"

    with pytest.raises(ZeroDivisionError):
        jax.pmap(body, "i")(np.arange(3.0))
    assert context.stack == []


@pytest.mark.fake_devices(4)
def test_nested_maps():
    context, seen = Context(), []

    def inner(x):
        context.stack.append("inner")
        total = lax.psum(x, "a")
        seen.append(list(context.stack))
        return total

    def outer(x):
        context.stack.append("outer")
        return jax.shard_map(inner, in_specs=P(), out_specs=P(), axis_names={"b"})(x)

    with jax.set_mesh(jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))):
        jax.shard_map(outer, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})(
            np.ones(2)
        )
    assert seen == [["outer", "inner"]] * 4
    assert context.stack == ["outer", "inner"]


def test_the_heap_is_searched_only_when_there_is_a_new_object():
    old = threading.local()
    gc.collect()
    with mock.patch.object(gc, "get_objects", wraps=gc.get_objects) as search:
        run(lambda wait: wait())
        search.reset_mock()
        run(lambda wait: wait())
        assert not search.called
        del old
        new = threading.local()
        new.value = 1
        run(lambda _: faketools.assert_equal(new.value, 1))
