"""Causal attention over FP4 queries and keys, a tile at a time. Scores are FP8 matmuls, and the softmax is FP32.

A program owns OWN tokens of one head and sweeps over the others, SWEEP at a time. Only the tiles on the diagonal pay
for the causal mask. Scores are in base 2: SCORE holds log2(e), 1/sqrt(DIM) and the step of the unpacked elements.

q, k and everything with one value for each token are [batch, heads, length, ...]. v, out and the gradients are
[batch, length, heads, DIM], and v has `v_stride` between tokens, since it is a slice of the QKV projection.
"""

import triton
import triton.language as tl


@triton.jit
def _place(length: tl.tensor, heads: tl.tensor, OWN: tl.constexpr, FROM_END: tl.constexpr) -> tl.tensor:
    """This program's batch, head and first token. The tiles with the longest sweeps start first."""
    count = tl.cdiv(length, OWN)
    tile, flat_head = tl.program_id(0) % count, (tl.program_id(0) // count).to(tl.int64)
    return flat_head // heads, flat_head % heads, (count - 1 - tile if FROM_END else tile) * OWN


@triton.jit
def _rows(x: tl.tensor, tokens: tl.tensor, stride: tl.tensor, length: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    places = tokens[:, None].to(tl.int64) * stride + tl.arange(0, DIM)[None, :]
    return tl.load(x + places, tokens[:, None] < length, other=0.0)


@triton.jit
def _store_rows(x: tl.tensor, values: tl.tensor, tokens: tl.tensor, stride: tl.tensor, length: tl.tensor) -> None:
    places = tokens[:, None].to(tl.int64) * stride + tl.arange(0, values.shape[1])[None, :]
    tl.store(x + places, values.to(x.dtype.element_ty), tokens[:, None] < length)


@triton.jit
def _scores(
    own: tl.tensor, own_scale: tl.tensor, swept: tl.tensor, swept_scales: tl.tensor,
    tokens: tl.tensor, length: tl.tensor, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    products = tl.dot(own, tl.trans(_rows(swept, tokens, DIM, length, DIM)))
    return products * tl.load(swept_scales + tokens, tokens < length, other=0.0)[None, :] * own_scale[:, None]


@triton.jit
def forward_kernel(
    q: tl.tensor, q_scales: tl.tensor, k: tl.tensor, k_scales: tl.tensor, v: tl.tensor,
    out: tl.tensor, log_sums: tl.tensor, length: tl.tensor, heads: tl.tensor, v_stride: tl.tensor,
    SHARE: tl.constexpr, SCORE: tl.constexpr, DIM: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, first = _place(length, heads, OWN, True)
    queries = first + tl.arange(0, OWN)
    q_start, k_start = (batch * heads + head) * length, (batch * heads + head) // SHARE * length
    v += batch * length * v_stride + head // SHARE * DIM
    q_tile = _rows(q + q_start * DIM, queries, DIM, length, DIM)
    q_scale = tl.load(q_scales + q_start + queries, queries < length, other=0.0) * SCORE

    peak, total = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    mixed = tl.zeros((OWN, DIM), tl.float32)
    for diagonal in tl.static_range(2):
        for start in range(first if diagonal else 0, tl.minimum(first + OWN, length) if diagonal else first, SWEEP):
            keys = start + tl.arange(0, SWEEP)
            scores = _scores(q_tile, q_scale, k + k_start * DIM, k_scales + k_start, keys, length, DIM)
            if diagonal:
                scores = tl.where(keys[None, :] <= queries[:, None], scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1))
            weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * shrink + tl.sum(weights, axis=1)
            mixed = tl.dot(weights.to(tl.bfloat16), _rows(v, keys, v_stride, length, DIM), mixed * shrink[:, None])

    _store_rows(out + (batch * length * heads + head) * DIM, mixed / total[:, None], queries, heads * DIM, length)
    tl.store(log_sums + q_start + queries, peak + tl.log2(total), queries < length)


@triton.jit
def query_grad_kernel(
    q: tl.tensor, q_scales: tl.tensor, k: tl.tensor, k_scales: tl.tensor, v: tl.tensor, k_values: tl.tensor,
    out: tl.tensor, grad: tl.tensor, log_sums: tl.tensor, offsets: tl.tensor, q_grad: tl.tensor,
    length: tl.tensor, heads: tl.tensor, v_stride: tl.tensor,
    SHARE: tl.constexpr, SCORE: tl.constexpr, DIM: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Q's gradient. It also leaves each query's `offsets`, grad · out, for the kernel below."""
    batch, head, first = _place(length, heads, OWN, True)
    queries, start_of_head = first + tl.arange(0, OWN), (batch * length * heads + head) * DIM
    q_start, k_start = (batch * heads + head) * length, (batch * heads + head) // SHARE * length
    v += batch * length * v_stride + head // SHARE * DIM
    grad_tile = _rows(grad + start_of_head, queries, heads * DIM, length, DIM)
    out_tile = _rows(out + start_of_head, queries, heads * DIM, length, DIM)
    offset = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), axis=1)
    tl.store(offsets + q_start + queries, offset, queries < length)
    q_tile = _rows(q + q_start * DIM, queries, DIM, length, DIM)
    q_scale = tl.load(q_scales + q_start + queries, queries < length, other=0.0) * SCORE
    log_sum = tl.load(log_sums + q_start + queries, queries < length, other=0.0)

    total = tl.zeros((OWN, DIM), tl.float32)
    for diagonal in tl.static_range(2):
        for start in range(first if diagonal else 0, tl.minimum(first + OWN, length) if diagonal else first, SWEEP):
            keys = start + tl.arange(0, SWEEP)
            scores = _scores(q_tile, q_scale, k + k_start * DIM, k_scales + k_start, keys, length, DIM)
            weights = tl.exp2(scores - log_sum[:, None])
            if diagonal:
                weights = tl.where(keys[None, :] <= queries[:, None], weights, 0.0)
            weight_grads = tl.dot(grad_tile, tl.trans(_rows(v, keys, v_stride, length, DIM)))
            score_grads = (weights * (weight_grads - offset[:, None])).to(tl.bfloat16)
            total = tl.dot(score_grads, _rows(k_values + k_start * DIM, keys, DIM, length, DIM), total)
    _store_rows(q_grad + start_of_head, total * DIM**-0.5, queries, heads * DIM, length)


@triton.jit
def key_value_grad_kernel(
    q: tl.tensor, q_scales: tl.tensor, k: tl.tensor, k_scales: tl.tensor, v: tl.tensor, q_values: tl.tensor,
    grad: tl.tensor, log_sums: tl.tensor, offsets: tl.tensor, k_grad: tl.tensor, v_grad: tl.tensor,
    length: tl.tensor, heads: tl.tensor, v_stride: tl.tensor,
    SHARE: tl.constexpr, SCORE: tl.constexpr, DIM: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    """K's and V's gradients, or the one that is not None, summed in a fixed order over the heads that share them."""
    kv_heads = heads // SHARE
    batch, kv_head, first = _place(length, kv_heads, OWN, False)
    keys, k_start = first + tl.arange(0, OWN), (batch * kv_heads + kv_head) * length
    k_tile = _rows(k + k_start * DIM, keys, DIM, length, DIM)
    k_scale = tl.load(k_scales + k_start + keys, keys < length, other=0.0) * SCORE
    v_tile = _rows(v + batch * length * v_stride + kv_head * DIM, keys, v_stride, length, DIM)

    k_total, v_total = tl.zeros((OWN, DIM), tl.float32), tl.zeros((OWN, DIM), tl.float32)
    for sharer in range(SHARE):
        head = kv_head * SHARE + sharer
        q_start, head_grad = (batch * heads + head) * length, grad + (batch * length * heads + head) * DIM
        for below in tl.static_range(2):
            for start in range(first + OWN if below else first, length if below else first + OWN, SWEEP):
                queries = start + tl.arange(0, SWEEP)
                scores = _scores(k_tile, k_scale, q + q_start * DIM, q_scales + q_start, queries, length, DIM)
                weights = tl.exp2(scores - tl.load(log_sums + q_start + queries, queries < length, other=0.0)[None, :])
                if not below:
                    weights = tl.where(keys[:, None] <= queries[None, :], weights, 0.0)
                grad_tile = _rows(head_grad, queries, heads * DIM, length, DIM)
                if v_grad is not None:
                    v_total = tl.dot(weights.to(tl.bfloat16), grad_tile, v_total)
                if k_grad is not None:
                    offset = tl.load(offsets + q_start + queries, queries < length, other=0.0)
                    score_grads = (weights * (tl.dot(v_tile, tl.trans(grad_tile)) - offset[None, :])).to(tl.bfloat16)
                    k_total = tl.dot(score_grads, _rows(q_values + q_start * DIM, queries, DIM, length, DIM), k_total)

    start_of_head = (batch * length * kv_heads + kv_head) * DIM
    if k_grad is not None:
        _store_rows(k_grad + start_of_head, k_total * DIM**-0.5, keys, kv_heads * DIM, length)
    if v_grad is not None:
        _store_rows(v_grad + start_of_head, v_total, keys, kv_heads * DIM, length)
