"""Causal attention over FP4 queries and keys, a tile at a time. Scores are FP8 matmuls, and the softmax is FP32.

A program owns OWN tokens of one head and sweeps over the others, SWEEP at a time. Only the tiles on the diagonal pay
for the causal mask. Scores are in base 2: SCORE holds log2(e), 1/sqrt(DIM) and the step of the unpacked elements.

q, k and everything with one value for each token are [batch, heads, length, ...]. v, out and the gradients are
[batch, length, heads, DIM], and v has V_STRIDE between tokens, since it is a slice of the QKV projection.
"""

import triton
import triton.language as tl


@triton.jit
def _place(length: tl.tensor, HEADS: tl.constexpr, OWN: tl.constexpr, FROM_END: tl.constexpr) -> tl.tensor:
    """This program's batch, head and first token. The tiles with the longest sweeps start first."""
    count = tl.cdiv(length, OWN)
    tile, flat_head = tl.program_id(0) % count, (tl.program_id(0) // count).to(tl.int64)
    return flat_head // HEADS, flat_head % HEADS, (count - 1 - tile if FROM_END else tile) * OWN


@triton.jit
def _rows(
    x: tl.tensor, first: tl.tensor, length: tl.tensor, COUNT: tl.constexpr, STRIDE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """COUNT tokens' vectors, or zeros past the end. Only the tile's origin is 64-bit, which saves registers."""
    tokens = tl.arange(0, COUNT)[:, None]
    places = tokens * STRIDE + tl.arange(0, DIM)[None, :]
    return tl.load(x + tl.cast(first, tl.int64) * STRIDE + places, tokens < length - first, other=0.0)


@triton.jit
def _values(x: tl.tensor, first: tl.tensor, length: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.load(x + first + tl.arange(0, COUNT), tl.arange(0, COUNT) < length - first, other=0.0)


@triton.jit
def _store_rows(x: tl.tensor, rows: tl.tensor, first: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr) -> None:
    tokens = tl.arange(0, rows.shape[0])[:, None]
    places = tokens * STRIDE + tl.arange(0, rows.shape[1])[None, :]
    tl.store(x + first.to(tl.int64) * STRIDE + places, rows.to(x.dtype.element_ty), tokens < length - first)


@triton.jit
def _scores(
    own: tl.tensor, own_scale: tl.tensor, swept: tl.tensor, swept_scales: tl.tensor,
    start: tl.tensor, length: tl.tensor, SWEEP: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    products = tl.dot(own, tl.trans(_rows(swept, start, length, SWEEP, DIM, DIM)))
    return products * _values(swept_scales, start, length, SWEEP)[None, :] * own_scale[:, None]


@triton.jit
def _lead(first: tl.tensor, start: tl.tensor, OWN: tl.constexpr, SWEEP: tl.constexpr) -> tl.tensor:
    """How many places each owned token comes after each swept one."""
    return (first - start + tl.arange(0, OWN))[:, None] - tl.arange(0, SWEEP)[None, :]


@triton.jit
def forward_kernel(
    q: tl.tensor, q_scales: tl.tensor, k: tl.tensor, k_scales: tl.tensor, v: tl.tensor,
    out: tl.tensor, log_sums: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, SHARE: tl.constexpr, DIM: tl.constexpr, V_STRIDE: tl.constexpr,
    SCORE: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    batch, head, first = _place(length, HEADS, OWN, True)
    q_head, k_head = (batch * HEADS + head) * length, (batch * HEADS + head) // SHARE * length
    v += batch * length * V_STRIDE + head // SHARE * DIM
    q_tile = _rows(q + q_head * DIM, first, length, OWN, DIM, DIM)
    q_scale = _values(q_scales + q_head, first, length, OWN) * SCORE

    peak, total = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    mixed = tl.zeros((OWN, DIM), tl.float32)
    for diagonal in tl.static_range(2):
        for start in range(first if diagonal else 0, first + OWN if diagonal else first, SWEEP):
            scores = _scores(q_tile, q_scale, k + k_head * DIM, k_scales + k_head, start, length, SWEEP, DIM)
            if diagonal:
                scores = tl.where(_lead(first, start, OWN, SWEEP) >= 0, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, axis=1))
            weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * shrink + tl.sum(weights, axis=1)
            v_tile = _rows(v, start, length, SWEEP, V_STRIDE, DIM)
            mixed = tl.dot(weights.to(tl.bfloat16), v_tile, mixed * shrink[:, None])

    _store_rows(out + (batch * length * HEADS + head) * DIM, mixed / total[:, None], first, length, HEADS * DIM)
    queries = first + tl.arange(0, OWN)
    tl.store(log_sums + q_head + queries, peak + tl.log2(total), queries < length)


@triton.jit
def query_grad_kernel(
    q: tl.tensor, q_scales: tl.tensor, k: tl.tensor, k_scales: tl.tensor, v: tl.tensor, k_values: tl.tensor,
    out: tl.tensor, grad: tl.tensor, log_sums: tl.tensor, offsets: tl.tensor, q_grad: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, SHARE: tl.constexpr, DIM: tl.constexpr, V_STRIDE: tl.constexpr,
    SCORE: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Q's gradient. It also leaves each query's `offsets`, grad · out, for the kernel below."""
    batch, head, first = _place(length, HEADS, OWN, True)
    queries, out_head = first + tl.arange(0, OWN), (batch * length * HEADS + head) * DIM
    q_head, k_head = (batch * HEADS + head) * length, (batch * HEADS + head) // SHARE * length
    v += batch * length * V_STRIDE + head // SHARE * DIM
    grad_tile = _rows(grad + out_head, first, length, OWN, HEADS * DIM, DIM)
    out_tile = _rows(out + out_head, first, length, OWN, HEADS * DIM, DIM)
    offset = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), axis=1)
    tl.store(offsets + q_head + queries, offset, queries < length)
    log_sum = _values(log_sums + q_head, first, length, OWN)
    q_tile = _rows(q + q_head * DIM, first, length, OWN, DIM, DIM)
    q_scale = _values(q_scales + q_head, first, length, OWN) * SCORE

    total = tl.zeros((OWN, DIM), tl.float32)
    for diagonal in tl.static_range(2):
        for start in range(first if diagonal else 0, first + OWN if diagonal else first, SWEEP):
            scores = _scores(q_tile, q_scale, k + k_head * DIM, k_scales + k_head, start, length, SWEEP, DIM)
            weights = tl.exp2(scores - log_sum[:, None])
            if diagonal:
                weights = tl.where(_lead(first, start, OWN, SWEEP) >= 0, weights, 0.0)
            weight_grads = tl.dot(grad_tile, tl.trans(_rows(v, start, length, SWEEP, V_STRIDE, DIM)))
            score_grads = (weights * (weight_grads - offset[:, None])).to(tl.bfloat16)
            total = tl.dot(score_grads, _rows(k_values + k_head * DIM, start, length, SWEEP, DIM, DIM), total)
    _store_rows(q_grad + out_head, total * DIM**-0.5, first, length, HEADS * DIM)


@triton.jit
def key_value_grad_kernel(
    q: tl.tensor, q_scales: tl.tensor, k: tl.tensor, k_scales: tl.tensor, v: tl.tensor, q_values: tl.tensor,
    grad: tl.tensor, log_sums: tl.tensor, offsets: tl.tensor, k_grad: tl.tensor, v_grad: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, SHARE: tl.constexpr, DIM: tl.constexpr, V_STRIDE: tl.constexpr,
    SCORE: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    """K's and V's gradients, or the one that is not None, summed in a fixed order over the heads that share them."""
    KV_HEADS: tl.constexpr = HEADS // SHARE
    batch, kv_head, first = _place(length, KV_HEADS, OWN, False)
    k_head = (batch * KV_HEADS + kv_head) * length
    k_tile = _rows(k + k_head * DIM, first, length, OWN, DIM, DIM)
    k_scale = _values(k_scales + k_head, first, length, OWN) * SCORE
    v_tile = _rows(v + batch * length * V_STRIDE + kv_head * DIM, first, length, OWN, V_STRIDE, DIM)

    k_total, v_total = tl.zeros((OWN, DIM), tl.float32), tl.zeros((OWN, DIM), tl.float32)
    for below in tl.static_range(2):
        turns = tl.cdiv(tl.maximum(length - first - OWN, 0), SWEEP) if below else OWN // SWEEP
        for turn in range(turns * SHARE):
            start, head = first + below * OWN + turn // SHARE * SWEEP, kv_head * SHARE + turn % SHARE
            q_head = (batch * HEADS + head) * length
            scores = _scores(k_tile, k_scale, q + q_head * DIM, q_scales + q_head, start, length, SWEEP, DIM)
            weights = tl.exp2(scores - _values(log_sums + q_head, start, length, SWEEP)[None, :])
            if not below:
                weights = tl.where(_lead(first, start, OWN, SWEEP) <= 0, weights, 0.0)
            grad_tile = _rows(grad + (batch * length * HEADS + head) * DIM, start, length, SWEEP, HEADS * DIM, DIM)
            if v_grad is not None:
                v_total = tl.dot(weights.to(tl.bfloat16), grad_tile, v_total)
            if k_grad is not None:
                offset = _values(offsets + q_head, start, length, SWEEP)
                score_grads = (weights * (tl.dot(v_tile, tl.trans(grad_tile)) - offset[None, :])).to(tl.bfloat16)
                k_total = tl.dot(score_grads, _rows(q_values + q_head * DIM, start, length, SWEEP, DIM, DIM), k_total)

    out_head = (batch * length * KV_HEADS + kv_head) * DIM
    if k_grad is not None:
        _store_rows(k_grad + out_head, k_total * DIM**-0.5, first, length, KV_HEADS * DIM)
    if v_grad is not None:
        _store_rows(v_grad + out_head, v_total, first, length, KV_HEADS * DIM)
