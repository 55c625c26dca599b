"""A user's tests of a small NNX transformer, run as they are under `--lockstep`."""

import re
import subprocess
import sys

import pytest

pytest.importorskip("flax.nnx")
pytest.importorskip("optax")

MODEL = """
import jax, jax.numpy as jnp, numpy as np
from flax import nnx
from jax import P, lax

TOKENS = np.arange(16).reshape(4, 4) % 7

class Layer(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(4, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.mlp = nnx.Linear(4, 4, rngs=rngs)

    @nnx.remat
    def __call__(self, x):
        x += self.attention(self.norm(x))
        hidden = self.mlp(x)
        HOOK
        return x + jax.nn.gelu(hidden)

class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(7, 4, rngs=rngs)
        self.layer = Layer(rngs)

    def __call__(self, tokens):
        return self.embed.attend(self.layer(self.embed(tokens)))

def loss(model, tokens):
    scores = jax.nn.log_softmax(model(tokens))
    return -(scores * jax.nn.one_hot(tokens, 7)).sum(-1).mean()

def parallel_loss(model, tokens):
    local = lambda model, tokens: lax.pmean(loss(model, tokens), "data")
    mesh, specs = jax.sharding.get_abstract_mesh(), (P(), P("data"))
    return nnx.shard_map(local, mesh=mesh, in_specs=specs, out_specs=P())(model, tokens)
"""
TESTS = """
import faketools, optax, pytest

@pytest.fixture(params=["Auto", "Explicit"])
def mesh(request):
    with faketools.fake_devices(2):
        mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType[request.param],))
        with jax.set_mesh(mesh):
            yield mesh

def test_training_step(mesh):
    model, tokens = Transformer(nnx.Rngs(0)), jax.device_put(TOKENS, P("data"))
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
    value, grads = nnx.jit(nnx.value_and_grad(parallel_loss))(model, tokens)
    faketools.assert_trees_all_close(
        (value, grads), nnx.value_and_grad(loss)(model, TOKENS), rtol=1e-4, atol=1e-5
    )
    faketools.assert_tree_sharding(grads, jax.NamedSharding(mesh, P()))
    optimizer.update(model, grads)
    assert loss(model, TOKENS) < value
"""
DEBUGGED = """
import faketools

with faketools.fake_devices(2), faketools.lockstep():
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "data")):
        model = Transformer(nnx.Rngs(0))
        print("loss", nnx.value_and_grad(parallel_loss)(model, TOKENS)[0])
"""


def python(folder, *arguments, typed=""):
    command = [sys.executable, *arguments]
    options = {"capture_output": True, "text": True, "timeout": 600}
    done = subprocess.run(command, input=typed, cwd=folder, **options)
    return done.stdout + done.stderr


@pytest.mark.slow
def test_a_transformers_tests_pass_under_lockstep(tmp_path):
    (tmp_path / "test_model.py").write_text(MODEL.replace("HOOK", "") + TESTS)
    output = python(tmp_path, "-m", "pytest", "-q", "--tb=short", "--lockstep")
    assert re.search(r"^2 passed", output, re.MULTILINE), output


@pytest.mark.slow
def test_pdb_stops_in_one_replica_of_a_rematerialised_layer(tmp_path):
    stop = 'if lax.axis_index("data") == 1: breakpoint()'
    (tmp_path / "train.py").write_text(MODEL.replace("HOOK", stop) + DEBUGGED)
    typed = (
        'p "at", int(lax.axis_index("data")), bool((hidden == self.mlp(x)).all())\n'
        "p hidden[0, 0, 0].item()\ncontinue\n"
    )
    output = python(tmp_path, "train.py", typed=typed)
    expected = r"\(Pdb\) \('at', 1, True\)\n\(Pdb\) -?\d\.\d+\n\(Pdb\) loss \d\.\d+"
    assert re.search(expected, output), output
    assert output.count("__call__()") == 1
