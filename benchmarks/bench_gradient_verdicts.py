"""How often `assert_numerical_grads` is wrong, beside chex's. Nothing here is timed.

Each function is checked at seeded points with its right gradient, and with each kind
of bug planted in it. A bug counts only if it changes the gradient by at least 5% in the
2-norm, or if it changes one element, of at least 1e-6 times the largest, by half. Both
libraries run with their default tolerances.
"""

import collections
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
from timing import describe_machine, print_table

import faketools

LIBRARIES = {"chex": chex, "faketools": faketools}
POINTS = 4


def fixed(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def descent(x):
    for _ in range(10):
        step = 0.1 * (x - 1) + 0.05 * x**3
        x = jnp.where((x > 1).any(), x - step, x + step + 0.1)
    return (x**2).sum()


def network(activation):
    def loss(w):
        hidden = activation(fixed(32, 16) @ w / 4)
        return -jax.nn.log_softmax(hidden @ fixed(16, 4))[:, 0].mean()

    return loss


def attention(x):
    return jax.nn.softmax(x @ x.T / 2) @ x


def recurrence(w):
    step = lambda h, x: (jnp.tanh(h @ w / 3 + x), None)
    return jax.lax.scan(step, jnp.zeros(6), fixed(20, 6))[0].sum()


FUNCTIONS = {
    "2-class cross-entropy": (lambda z: -jax.nn.log_softmax(z)[0], (2,)),
    "10-class cross-entropy": (lambda z: -jax.nn.log_softmax(z)[:, 0].mean(), (4, 10)),
    "weighted sum": (lambda x: x @ np.arange(1, 9, dtype="f"), (8,)),
    "3x3 bilinear form": (lambda w: fixed(3) @ w @ fixed(3, 1)[:, 0], (3, 3)),
    "log-determinant": (lambda a: jnp.linalg.slogdet(a + 4 * jnp.eye(4))[1], (4, 4)),
    "softmax": (jax.nn.softmax, (5,)),
    "layer norm": (jax.nn.standardize, (4, 8)),
    "attention": (attention, (6, 6)),
    "tanh network": (network(jnp.tanh), (16, 16)),
    "relu network": (network(jax.nn.relu), (16, 16)),
    "recurrence": (recurrence, (6, 6)),
    "ten descent steps": (descent, (2, 4)),
    "maximum of rows": (lambda x: x.max(1).sum(), (8, 8)),
    "large offset": (lambda x: 1000 + jnp.sin(x).sum(), (4,)),
    "high frequency": (lambda x: jnp.sin(200 * x).sum(), (4,)),
    "large sum of squares": (lambda x: (x**2).sum(), (64, 64)),
    "large mean": (lambda x: jnp.abs(10 * x - 1).mean(), (64, 64)),
    "tiny slope": (lambda x: 1e-5 * jnp.sin(x).sum(), (8,)),
    "tiny slope, large input": (lambda x: 1e-7 * jnp.sin(x).sum(), (96, 96)),
    "uneven scales": (lambda x: jnp.sin(x) @ np.logspace(-2, 3, 6, dtype="f"), (6,)),
    "float32 inside": (lambda x: jnp.sin(x.astype("f")).sum(), (32, 32)),
    "sines in bfloat16": (lambda x: jnp.sin(x).sum(), (8,)),
    "softmax in bfloat16": (jax.nn.softmax, (5,)),
    "attention in bfloat16": (attention, (6, 6)),
}


def swap(g, random):
    order = np.arange(g.size)
    i, j = random.choice(g.size, 2, replace=False)
    order[[i, j]] = j, i
    return order, 1


def one_element(factor):
    def bug(g, random):
        return np.arange(g.size), np.where(
            np.arange(g.size) == random.integers(g.size), factor, 1
        )

    return bug


# A bug reorders the elements of the gradient and scales them.
BUGS = {
    "all zero": lambda g, random: (np.arange(g.size), 0),
    "wrong sign": lambda g, random: (np.arange(g.size), -1),
    "10% too large": lambda g, random: (np.arange(g.size), 1.1),
    "transposed": lambda g, random: (np.arange(g.size).reshape(g.shape).T.ravel(), 1),
    "shifted by one": lambda g, random: (np.roll(np.arange(g.size), 1), 1),
    "two elements swapped": swap,
    "one element lost": one_element(0),
    "one element doubled": one_element(2),
}


@jax.custom_jvp
def spoilt(x, source, factor):
    """The identity, whose gradient at `source[i]` is `factor[i]` times that at `i`."""
    return x


@spoilt.defjvp
def _spoilt_jvp(primals, tangents):
    x, source, factor = primals
    return x, (tangents[0].ravel()[source] * factor.astype(x.dtype)).reshape(x.shape)


def passes(library, f, x):
    try:
        library.assert_numerical_grads(f, (x,), order=1)
    except AssertionError:
        return False
    return True


def matters(gradient, source, factor):
    wrong = np.zeros(gradient.size)
    wrong[source] = gradient.ravel() * factor
    errors, sizes = np.abs(wrong - gradient.ravel()), np.abs(gradient.ravel())
    one_element = (errors >= np.maximum(sizes / 2, 1e-6 * sizes.max())).any()
    if one_element and gradient.size <= 4096:
        return True
    return np.linalg.norm(errors) >= 0.05 * np.linalg.norm(sizes)


def count_errors(seed):
    """Returns the cases, and each library's wrong verdicts, by kind of case."""
    counts = collections.defaultdict(collections.Counter)
    random = np.random.default_rng(seed)
    for name, (function, shape) in FUNCTIONS.items():
        jitted = jax.jit(lambda *args, f=function: f(spoilt(*args)))
        dtype = jnp.bfloat16 if name.endswith("bfloat16") else jnp.float32
        for point in range(POINTS):
            x = jnp.asarray(random.normal(size=shape), dtype)
            right = np.arange(x.size, dtype="i4"), np.ones(x.size, "f")
            y, pull_back = jax.vjp(lambda x: jitted(x, *right), x)  # noqa: B023
            weights = random.choice([-1, 1], y.shape).astype(y.dtype)
            gradient = np.asarray(pull_back(weights)[0], float)
            cases = {"right": right}
            for bug, plant in BUGS.items() if point < POINTS // 2 else ():
                source, factor = plant(gradient, random)
                if matters(gradient, source, factor):
                    cases[bug] = source.astype("i4"), right[1] * np.float32(factor)
            for kind, args in cases.items():
                counts[kind]["cases"] += 1
                f = lambda x: jitted(x, *args)  # noqa: B023
                for label, library in LIBRARIES.items():
                    if passes(library, f, x) != (kind == "right"):
                        counts[kind][label] += 1
                        if label == "faketools":
                            print(f"faketools is wrong: {name}, point {point}, {kind}")
    return counts


if __name__ == "__main__":
    print(describe_machine())
    counts = count_errors(int(sys.argv[1]) if sys.argv[1:] else 0)
    rows = {"Right gradients rejected": counts.pop("right")}
    rows["Wrong gradients accepted"] = sum(counts.values(), collections.Counter())
    rows |= {f"... {bug}": counts[bug] for bug in BUGS}
    columns = ["cases", *LIBRARIES]
    table = [(name, *(row[c] for c in columns)) for name, row in rows.items()]
    print_table(["Verdict", "Cases", *LIBRARIES], table)
