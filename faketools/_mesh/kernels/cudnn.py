"""Computes what cuDNN's attention would. JAX has already checked its restrictions."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from faketools._jax.hooks.patch import patched
from faketools._jax.lookup import Name
from faketools._jax.names import Names, private
from faketools._jax.types import Primitive

Function = Callable[..., list[jax.Array]]
_HEADS_FIRST = 1  # The layout BNTH. The other is BTNH.
_OPERANDS = 10


@functools.cache
def functions() -> Mapping[Primitive, Function]:
    """Each takes its primitive's operands and parameters."""
    return {_place(name).value: function for name, function in _BY_NAME.items()}


@contextlib.contextmanager
def compiled_when_eager() -> Iterator[None]:
    """Or JAX would bind other primitives, with operands that only cuDNN can read."""
    with contextlib.ExitStack() as stack:
        for name in _BY_NAME:
            compiled = functools.partial(private.apply_primitive, _place(name).value)
            stack.enter_context(patched(_place(name, ".impl"), compiled))
        yield


def _place(name: str, attribute: str = "") -> Name:
    return Names.cudnn_attention.member(
        f"_dot_product_attention_{name}_p_wrapper{attribute}"
    )


def _refusal(what: str, why: str) -> NotImplementedError:
    return NotImplementedError(
        f"fake_mesh cannot compute cuDNN's attention with {what}, since {why}. Test "
        "without that, or check the program without running it, under fake_pod."
    )


def _fp8(*_: jax.Array, **__: object) -> list[jax.Array]:
    raise _refusal("use_fp8", "only cuDNN knows where it rounds")


def _forward(*args: jax.Array, is_training: bool, **params: Any) -> list[jax.Array]:
    return list(_attention(*args, **params)[: 1 + is_training])


def _backward(*args: jax.Array, **params: Any) -> list[jax.Array]:
    _, _, cotangent, *extra = args[_OPERANDS:]
    _, wants_bias = params["variadic_args"]
    count = 3 + wants_bias

    def output(*inputs: jax.Array) -> jax.Array:
        return _attention(*inputs, *args[count:_OPERANDS], *extra, **params)[0]

    return list(jax.vjp(output, *args[:count])[1](cotangent))


def _attention(
    *args: jax.Array,
    scale: float,
    seed: int,
    dropout_rate: float,
    variadic_args: tuple[bool, bool],
    mask_type: Any,
    layout: int,
    sliding_window_length: int | None,
    score_mod: Callable[..., jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output, and the logarithm of each softmax's sum.

    An operand that was not given is empty.
    """
    if dropout_rate:
        raise _refusal("dropout", "only cuDNN knows which elements it drops")
    if mask_type.name == "ALIBI":
        raise _refusal("ALiBi", "JAX does not say what that computes")
    (
        q,
        k,
        v,
        bias,
        q_lengths,
        k_lengths,
        q_starts,
        k_starts,
        k_pages,
        v_pages,
        *extra,
    ) = args
    dtype = q.dtype
    if layout != _HEADS_FIRST:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    if k_pages.size:
        k, v = _from_pages(k, k_pages), _from_pages(v, v_pages)
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = _product("bnth,bnsh->bnts", q, k) * scale
    if variadic_args[0]:
        scores += bias.astype(jnp.float32)
    if score_mod:
        scores = score_mod(scores, *extra)

    is_packed = q_starts.ndim == 2 and q_starts.shape[1] > 2
    is_padded = "PADDING" in mask_type.name or is_packed or bool(k_pages.size)
    (q_segment, row), (k_segment, column) = (
        _places(
            x.shape[2], lengths if is_padded else None, starts if is_packed else None
        )
        for x, lengths, starts in ((q, q_lengths, q_starts), (k, k_lengths, k_starts))
    )
    behind = row[:, :, None] - column[:, None]
    seen = (q_segment[:, :, None] == k_segment[:, None]) & (k_segment[:, None] >= 0)
    if "CAUSAL" in mask_type.name or sliding_window_length:
        seen &= (behind >= 0) & (behind < (sliding_window_length or q.shape[2]))
    # Padded queries see nothing, and give zeros.
    weights = jax.nn.softmax(scores, where=seen[:, None])
    out = _product("bnts,bnsh->bnth", weights.astype(dtype), v).astype(dtype)
    sums = jax.nn.logsumexp(scores, axis=-1, where=seen[:, None])
    if is_packed:  # JAX does not say how they are laid out then.
        sums = jnp.full((q_lengths.size, *sums.shape[1:]), jnp.nan, sums.dtype)
    return out if layout == _HEADS_FIRST else out.swapaxes(1, 2), sums


def _product(subscripts: str, *operands: jax.Array) -> jax.Array:
    wide = (x.astype(jnp.float32) for x in operands)
    return jnp.einsum(subscripts, *wide, precision=lax.Precision.HIGHEST)


def _from_pages(pages: jax.Array, table: jax.Array) -> jax.Array:
    """Takes [page, head, position, feature], and a table of [batch, 1, page, 1]."""
    own = pages[table[:, 0, :, 0]].swapaxes(1, 2)
    return own.reshape(*own.shape[:2], -1, own.shape[-1])


def _places(
    count: int, lengths: jax.Array | None, starts: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Returns each token's segment, which is -1 for padding, and its place in that."""
    tokens = jnp.arange(count)[None]
    if lengths is None:
        return jnp.zeros_like(tokens), tokens
    if starts is None:
        return jnp.where(tokens < lengths.reshape(-1, 1), 0, -1), tokens
    within = tokens[:, None] - starts[:, :-1, None]
    belongs = (within >= 0) & (within < lengths[:, :, None])
    segment = jnp.where(belongs.any(1), belongs.argmax(1), -1)
    return segment, jnp.where(belongs, within, 0).sum(1)


_BY_NAME: dict[str, Function] = {
    "fwd": _forward,
    "bwd": _backward,
    "fp8_fwd": _fp8,
    "fp8_bwd": _fp8,
}
