"""Causal attention over FP4 queries and keys, a tile at a time. Scores are FP8 matmuls, and the softmax is FP32.

A program owns OWN tokens of one head and sweeps over the others, SWEEP at a time. Only the tiles on the diagonal pay
for the causal mask. Scores are in base 2: SCORE holds log2(e), 1/sqrt(DIM) and the step of the unpacked elements.

Q and K share their tensors, Q's heads first (see `fp4`). `elements` is [batch, heads, length, DIM], and what has one
value for each token is [batch, heads, length padded to whole tiles]. `values`, v, out and the gradients are
[batch, length, heads, DIM], and v has V_STRIDE between tokens, since it is a slice of the QKV projection.

`score_grads` is the gradient of the scores, if it is stored: the causal tiles only, each [OWN keys, OWN queries], in
the order in which their keys' program visits them. It, and whatever is `swept_`, may be a pointer or a TMA descriptor.
"""

import triton
import triton.language as tl

from narrowcast.backends.cuda.cast import frozen_reciprocal, merge_amax, store_both_ways
from narrowcast.backends.cuda.fp4 import TOKEN_PADDING

_PADDING = tl.constexpr(TOKEN_PADDING)
_WAVE = tl.constexpr(512)
"""Programs that are ordered together: enough to even out over a GPU, and few enough to share their loads in L2."""


@triton.jit
def place(
    program: tl.tensor, programs: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, OWN: tl.constexpr, OWNS_KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A program's batch, head and first token.

    Heads are taken a wave at a time, and in each wave the longest sweeps of all its heads start first. Waves are
    counted from the end, so that the last, which decides when the kernel ends, is a full one.
    """
    tiles = tl.cdiv(length, OWN)
    wave_heads = tl.cdiv(_WAVE, tiles)
    remaining = programs - 1 - program
    first_head = remaining // (wave_heads * tiles) * wave_heads
    heads = tl.minimum(wave_heads, programs // tiles - first_head)
    in_wave = remaining - first_head * tiles
    head = first_head + in_wave % heads
    tile = tiles - 1 - in_wave // heads if OWNS_KEYS else in_wave // heads
    return head // HEADS, head % HEADS, tile * OWN


@triton.jit
def _rows(
    x: tl.tensor, matrix: tl.tensor, first: tl.tensor, column: tl.tensor, length: tl.tensor,
    COUNT: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A COUNT × WIDTH tile of x [matrices, length, STRIDE], with zeros past the last row."""
    if isinstance(x, tl.tensor_descriptor):
        tile = x.load([matrix, first, column]).reshape(COUNT, WIDTH)
    else:
        rows = tl.arange(0, COUNT)[:, None]
        origin = x + (matrix.to(tl.int64) * length + first) * STRIDE + column  # the rest is 32-bit, to save registers
        tile = tl.load(origin + (rows * STRIDE + tl.arange(0, WIDTH)[None, :]), rows < length - first, other=0.0)
    return tile


@triton.jit
def _store_rows(
    x: tl.tensor, tile: tl.tensor, matrix: tl.tensor, first: tl.tensor, column: tl.tensor, length: tl.tensor,
    STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    if isinstance(x, tl.tensor_descriptor):
        x.store([matrix, first, column], tile.to(x.dtype)[None, :, :])
    else:
        rows = tl.arange(0, tile.shape[0])[:, None]
        origin = x + (matrix.to(tl.int64) * length + first) * STRIDE + column
        places = rows * STRIDE + tl.arange(0, tile.shape[1])[None, :]
        tl.store(origin + places, tile.to(x.dtype.element_ty), rows < length - first)


@triton.jit
def _per_token(
    x: tl.tensor, head: tl.tensor, first: tl.tensor, length: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """Where COUNT tokens' values are. The padding spares them a mask."""
    return x + (head * tl.cdiv(length, _PADDING) * _PADDING + first) + tl.arange(0, COUNT)


@triton.jit
def _products(
    own: tl.tensor, swept_elements: tl.tensor, scales: tl.tensor, head: tl.tensor, start: tl.tensor, length: tl.tensor,
    SWEEP: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scores, but for the owned tokens' scales."""
    swept = _rows(swept_elements, head, start, 0, length, SWEEP, DIM, DIM)
    return tl.dot(own, tl.trans(swept)) * tl.load(_per_token(scales, head, start, length, SWEEP))[None, :]


@triton.jit
def _lead(first: tl.tensor, start: tl.tensor, OWN: tl.constexpr, SWEEP: tl.constexpr) -> tl.tensor:
    """How many places each owned token comes after each swept one."""
    return (first - start + tl.arange(0, OWN))[:, None] - tl.arange(0, SWEEP)[None, :]


@triton.jit
def _visit(
    turn: tl.tensor, length: tl.tensor, SHARE: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """A turn of a sweep over queries: how many tiles it has left behind, its head among SHARE, and its first query.

    Every sweep starts at the last tile, so programs that start together read the same queries together.
    """
    behind = turn // (OWN // SWEEP)
    return behind, behind % SHARE, (tl.cdiv(length, OWN) - 1 - behind // SHARE) * OWN + turn % (OWN // SWEEP) * SWEEP


@triton.jit
def _first_stored(
    kv_head: tl.tensor, key: tl.tensor, length: tl.tensor, SHARE: tl.constexpr, OWN: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """Where a key's tiles start in `score_grads`. The heads are counted through the whole batch."""
    tiles = tl.cdiv(length, OWN)
    later = tiles - 1 - key // OWN
    return (kv_head * (tiles * (tiles + 1) // 2) + later * (later + 1) // 2) * SHARE


@triton.jit
def forward_kernel(
    elements: tl.tensor, scales: tl.tensor, swept_elements: tl.tensor, swept_v: tl.tensor,
    out: tl.tensor, log_sums: tl.tensor, by_rows: tl.tensor, by_columns: tl.tensor, cast_scale: tl.tensor,
    frozen: tl.tensor, pending: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_STRIDE: tl.constexpr,
    SCORE: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Given a `frozen` scale, it also leaves what `cast_fp8` would for out [tokens, HEADS × DIM]."""
    batch, head, first = place(tl.program_id(0), tl.num_programs(0), length, HEADS, OWN, False)
    kv_head = head // (HEADS // KV_HEADS)
    q_head = batch * (HEADS + KV_HEADS) + head
    k_head = batch * (HEADS + KV_HEADS) + HEADS + kv_head
    q_tile = _rows(elements, q_head, first, 0, length, OWN, DIM, DIM)
    q_scale = tl.load(_per_token(scales, q_head, first, length, OWN)) * SCORE

    peak = tl.full((OWN,), float("-inf"), tl.float32)
    total = tl.zeros((OWN,), tl.float32)
    mixed = tl.zeros((OWN, DIM), tl.float32)
    for diagonal in tl.static_range(2):
        for start in range(first if diagonal else 0, first + OWN if diagonal else first, SWEEP):
            products = _products(q_tile, swept_elements, scales, k_head, start, length, SWEEP, DIM)
            scores = products * q_scale[:, None]
            if diagonal:
                scores = tl.where(_lead(first, start, OWN, SWEEP) >= 0, scores, float("-inf"))
            # Scaling the maximum leaves the scores with one use, where their scale joins a multiply-add.
            new_peak = tl.maximum(peak, tl.max(scores, axis=1) if diagonal else tl.max(products, axis=1) * q_scale)
            weights = tl.exp2(scores - new_peak[:, None])
            shrink = tl.exp2(peak - new_peak)
            peak = new_peak
            total = total * shrink + tl.sum(weights, axis=1)
            v_tile = _rows(swept_v, batch, start, kv_head * DIM, length, SWEEP, DIM, V_STRIDE)
            mixed = tl.dot(weights.to(tl.bfloat16), v_tile, mixed * shrink[:, None])

    rounded = (mixed * (1 / total)[:, None]).to(out.dtype.element_ty)
    _store_rows(out, rounded, batch, first, head * DIM, length, HEADS * DIM)
    tl.store(_per_token(log_sums, batch * HEADS + head, first, length, OWN), peak + tl.log2(total))
    if frozen is not None:
        tokens = tl.num_programs(0) // (HEADS * (length // OWN)) * length
        rows = batch * length + first + tl.arange(0, OWN)[:, None]
        reciprocal = frozen_reciprocal(frozen, cast_scale)
        halves = rounded.reshape(OWN, 2, DIM // 2).permute(0, 2, 1).split()  # the whole tile at once would spill
        for half in tl.static_range(2):
            columns = head * DIM + half * (DIM // 2) + tl.arange(0, DIM // 2)[None, :]
            values = halves[half].to(tl.float32)
            sizes = store_both_ways(values, reciprocal, by_rows, by_columns, rows, columns, None, tokens, HEADS * DIM)
            merge_amax(pending, sizes)


@triton.jit
def key_value_grad_kernel(
    elements: tl.tensor, scales: tl.tensor, v: tl.tensor, log_sums: tl.tensor, offsets: tl.tensor,
    swept_elements: tl.tensor, swept_grad: tl.tensor, swept_values: tl.tensor,
    k_grad: tl.tensor, v_grad: tl.tensor, score_grads: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_STRIDE: tl.constexpr,
    SCORE: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Those of the three gradients that are not None. K's and V's are summed over their heads in a fixed order.

    At DIM 256 this takes every register. It spills if the diagonal has a loop of its own, if addresses are hoisted out
    of the loop, or if the offsets are subtracted after their matmul.
    """
    SHARE: tl.constexpr = HEADS // KV_HEADS
    ALL_HEADS: tl.constexpr = HEADS + KV_HEADS
    batch, kv_head, first = place(tl.program_id(0), tl.num_programs(0), length, KV_HEADS, OWN, True)
    k_head = batch * ALL_HEADS + HEADS + kv_head
    k_tile = _rows(elements, k_head, first, 0, length, OWN, DIM, DIM)
    k_scale = tl.load(_per_token(scales, k_head, first, length, OWN)) * SCORE
    v_tile = _rows(v, batch, first, kv_head * DIM, length, OWN, DIM, V_STRIDE)

    k_total = tl.zeros((OWN, DIM), tl.float32)
    v_total = tl.zeros((OWN, DIM), tl.float32)
    stored = _first_stored(batch * KV_HEADS + kv_head, first, length, SHARE, OWN)
    for turn in tl.range(tl.cdiv(length - first, OWN) * (OWN // SWEEP * SHARE), disable_licm=DIM > 64):
        behind, sharer, start = _visit(turn, length, SHARE, OWN, SWEEP)
        head = kv_head * SHARE + sharer
        products = _products(k_tile, swept_elements, scales, batch * ALL_HEADS + head, start, length, SWEEP, DIM)
        log_sum = tl.load(_per_token(log_sums, batch * HEADS + head, start, length, SWEEP))
        weights = tl.exp2(products * k_scale[:, None] - log_sum[None, :])
        if start < first + OWN:
            weights = tl.where(_lead(first, start, OWN, SWEEP) <= 0, weights, 0.0)
        grad_tile = _rows(swept_grad, batch, start, head * DIM, length, SWEEP, DIM, HEADS * DIM)
        if v_grad is not None:
            v_total = tl.dot(weights.to(tl.bfloat16), grad_tile, v_total)
        if k_grad is not None or score_grads is not None:
            offset = tl.load(_per_token(offsets, batch * HEADS + head, start, length, SWEEP))
            centred = tl.dot(v_tile, tl.trans(grad_tile), tl.broadcast_to(-offset[None, :], (OWN, SWEEP)))
            slopes = (weights * centred).to(tl.bfloat16)
        if score_grads is not None:
            _store_rows(score_grads, slopes, stored + behind, 0, turn % (OWN // SWEEP) * SWEEP, OWN, OWN)
        if k_grad is not None:
            q_values = _rows(swept_values, batch, start, head * DIM, length, SWEEP, DIM, ALL_HEADS * DIM)
            k_total = tl.dot(slopes, q_values, k_total)

    if k_grad is not None:
        _store_rows(k_grad, k_total * DIM**-0.5, batch, first, kv_head * DIM, length, KV_HEADS * DIM)
    if v_grad is not None:
        _store_rows(v_grad, v_total, batch, first, kv_head * DIM, length, KV_HEADS * DIM)


@triton.jit
def query_grad_kernel(
    elements: tl.tensor, scales: tl.tensor, grad: tl.tensor, log_sums: tl.tensor, offsets: tl.tensor,
    swept_elements: tl.tensor, swept_v: tl.tensor, swept_values: tl.tensor, q_grad: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_STRIDE: tl.constexpr,
    SCORE: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Q's gradient, with the scores and their gradient worked out again."""
    ALL_HEADS: tl.constexpr = HEADS + KV_HEADS
    batch, head, first = place(tl.program_id(0), tl.num_programs(0), length, HEADS, OWN, False)
    kv_head = head // (HEADS // KV_HEADS)
    k_head = batch * ALL_HEADS + HEADS + kv_head
    q_tile = _rows(elements, batch * ALL_HEADS + head, first, 0, length, OWN, DIM, DIM)
    q_scale = tl.load(_per_token(scales, batch * ALL_HEADS + head, first, length, OWN)) * SCORE
    grad_tile = _rows(grad, batch, first, head * DIM, length, OWN, DIM, HEADS * DIM)
    log_sum = tl.load(_per_token(log_sums, batch * HEADS + head, first, length, OWN))
    offset = tl.load(_per_token(offsets, batch * HEADS + head, first, length, OWN))

    total = tl.zeros((OWN, DIM), tl.float32)
    for start in range(0, first + OWN, SWEEP):
        products = _products(q_tile, swept_elements, scales, k_head, start, length, SWEEP, DIM)
        weights = tl.exp2(products * q_scale[:, None] - log_sum[:, None])
        if start >= first:
            weights = tl.where(_lead(first, start, OWN, SWEEP) >= 0, weights, 0.0)
        v_tile = _rows(swept_v, batch, start, kv_head * DIM, length, SWEEP, DIM, V_STRIDE)
        slopes = (weights * (tl.dot(grad_tile, tl.trans(v_tile)) - offset[:, None])).to(tl.bfloat16)
        k_values = _rows(swept_values, batch, start, (HEADS + kv_head) * DIM, length, SWEEP, DIM, ALL_HEADS * DIM)
        total = tl.dot(slopes, k_values, total)
    _store_rows(q_grad, total * DIM**-0.5, batch, first, head * DIM, length, HEADS * DIM)


@triton.jit
def stored_query_grad_kernel(
    q_grad: tl.tensor, swept_score_grads: tl.tensor, swept_values: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    """Q's gradient as a plain matmul: the stored gradient of the scores, times K."""
    SHARE: tl.constexpr = HEADS // KV_HEADS
    ALL_HEADS: tl.constexpr = HEADS + KV_HEADS
    batch, head, first = place(tl.program_id(0), tl.num_programs(0), length, HEADS, OWN, False)
    kv_head = head // SHARE
    behind = (tl.cdiv(length - first, OWN) - 1) * SHARE + head % SHARE
    total = tl.zeros((OWN, DIM), tl.float32)
    for start in range(0, first + OWN, SWEEP):
        stored = _first_stored(batch * KV_HEADS + kv_head, start, length, SHARE, OWN)
        slopes = _rows(swept_score_grads, stored + behind, start % OWN, 0, OWN, SWEEP, OWN, OWN)
        k_values = _rows(swept_values, batch, start, (HEADS + kv_head) * DIM, length, SWEEP, DIM, ALL_HEADS * DIM)
        total = tl.dot(tl.trans(slopes), k_values, total)
    _store_rows(q_grad, total * DIM**-0.5, batch, first, head * DIM, length, HEADS * DIM)


@triton.jit
def stored_key_grad_kernel(
    k_grad: tl.tensor, swept_score_grads: tl.tensor, swept_values: tl.tensor, length: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, OWN: tl.constexpr, SWEEP: tl.constexpr,
) -> None:  # fmt: skip
    """K's gradient as a plain matmul: the stored gradient of the scores, times Q."""
    SHARE: tl.constexpr = HEADS // KV_HEADS
    ALL_HEADS: tl.constexpr = HEADS + KV_HEADS
    batch, kv_head, first = place(tl.program_id(0), tl.num_programs(0), length, KV_HEADS, OWN, True)
    stored = _first_stored(batch * KV_HEADS + kv_head, first, length, SHARE, OWN)
    total = tl.zeros((OWN, DIM), tl.float32)
    for turn in range(tl.cdiv(length - first, OWN) * (OWN // SWEEP * SHARE)):
        behind, sharer, start = _visit(turn, length, SHARE, OWN, SWEEP)
        head = kv_head * SHARE + sharer
        slopes = _rows(swept_score_grads, stored + behind, 0, turn % (OWN // SWEEP) * SWEEP, OWN, OWN, SWEEP, OWN)
        q_values = _rows(swept_values, batch, start, head * DIM, length, SWEEP, DIM, ALL_HEADS * DIM)
        total = tl.dot(slopes, q_values, total)
    _store_rows(k_grad, total * DIM**-0.5, batch, first, kv_head * DIM, length, KV_HEADS * DIM)
