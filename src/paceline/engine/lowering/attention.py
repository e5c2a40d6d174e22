"""Lowering rules for scaled dot-product attention, on [batch, heads, positions, features]."""

import math
from typing import Any

from paceline.engine.codes import Op
from paceline.engine.lowering.algebra import Array, apply, float32_only
from paceline.engine.lowering.movement import lower_triangle
from paceline.engine.lowering.products import batched_product
from paceline.engine.lowering.reductions import safe_softmax_parts
from paceline.engine.lowering.rules import lowers
from paceline.engine.program import Unsupported

_MOST_SCORES = 2**22  # beyond this PyTorch's kernel is the better one, since it never holds them all


def _product(a: Array, b: Array) -> Array:
    return batched_product(a.flatten(0), b.flatten(0)).reshape([*a.shape[:-1], b.shape[-1]])


def _factor(query: Array, scale: float | None = None, **_: Any) -> float:
    return query.shape[-1] ** -0.5 if scale is None else scale


def _scores(query: Array, key: Array, is_causal: bool, attn_mask: Array | None = None, **options: Any) -> Array:
    float32_only(query, attn_mask)
    if query.shape[:2] != key.shape[:2] or math.prod(query.shape[:3]) * key.shape[2] > _MOST_SCORES:
        raise Unsupported("attention with shared heads, or over very many pairs")
    scores = _product(query, key.T) * _factor(query, **options)
    scores = lower_triangle(scores, fill=-math.inf) if is_causal else scores
    return scores + attn_mask if attn_mask else scores


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def attention(
    query: Array, key: Array, value: Array, dropout_p: float = 0, is_causal: bool = False, **options: Any
) -> tuple[Array, Array]:
    """Also gives the logsumexp of each query's scores. PyTorch takes another way if there is dropout."""
    weights, total, top = safe_softmax_parts(_scores(query, key, is_causal, **options), -1)
    return _product(weights, value) / total, apply(Op.LOG, total) + top


@lowers("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    out: Array,
    logsumexp: Array,
    dropout_p: float,
    is_causal: bool,
    **options: Any,
) -> tuple[Array, Array, Array]:
    weights = apply(Op.EXP, _scores(query, key, is_causal, **options) - logsumexp.unsqueeze(-1))
    scores_grad = weights * (_product(grad, value.T) - (grad * out).sum([-1])) * _factor(query, **options)
    return _product(scores_grad, key), _product(scores_grad.T, query), _product(weights.T, grad)
