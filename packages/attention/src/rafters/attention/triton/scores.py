"""Products, logits and probabilities of a pair of tiles.

Every kernel forms a logit by the same operations, and subtracts row_max or the lse from it before
any other rounding. So the backward finds the forward's probabilities however large the logits.
"""

import triton
import triton.language as tl

from rafters.attention.triton.arguments import Layout
from rafters.attention.triton.geometry import (
    PerAxis,
    TileCoord,
    Windows,
    in_window,
    in_window_along,
)
from rafters.attention.triton.memory import distances
from rafters.core.triton_dot import IS_INTERPRETED, nearest_tf32, tensor_core_dot

NEG_INF = tl.constexpr(float("-inf"))
_LONGEST_SUM, _PARTS = tl.constexpr(256), tl.constexpr(8)  # in float32
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _split(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Rounds to TF32, and returns what is left too."""
    high = nearest_tf32(x)
    return high, x - high


@triton.jit
def _small_terms(
    a: tl.tensor, b: tl.tensor, OWNS_KEYS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The high parts of both, and the sum of the two products that have a low part."""
    a_high, a_low = _split(a)
    b_high, b_low = _split(b)
    if OWNS_KEYS:
        small = tl.dot(a_high, b_low, input_precision="tf32")
        small = tl.dot(a_low, b_high, small, input_precision="tf32")
    else:
        small = tl.dot(a_low, b_high, input_precision="tf32")
        small = tl.dot(a_high, b_low, small, input_precision="tf32")
    return a_high, b_high, small


@triton.jit
def _product_in_parts(a: tl.tensor, b: tl.tensor, OWNS_KEYS: tl.constexpr) -> tl.tensor:
    """As a batch of shorter sums, one for each warp. Else each would hold all of `a`, and spill."""
    a = tl.permute(tl.reshape(a, (a.shape[0], _PARTS, a.shape[1] // _PARTS)), (1, 0, 2))
    b = tl.reshape(b, (_PARTS, b.shape[0] // _PARTS, b.shape[1]))
    a_high, b_high, small = _small_terms(a, b, OWNS_KEYS)
    return tl.sum(tl.dot(a_high, b_high, small, input_precision="tf32"), 0)


@triton.jit
def product(
    a: tl.tensor, b: tl.tensor, OWNS_KEYS: tl.constexpr = False, LONG: tl.constexpr = 128
) -> tl.tensor:
    """float32 takes three TF32 passes (Ootomo and Yokota), the small terms first, and a fourth for
    sums of over LONG terms. OWNS_KEYS takes the order that gives the transposed product's bits."""
    if b.dtype == tl.float32 and a.shape[1] > _LONGEST_SUM:
        result = _product_in_parts(a, b, OWNS_KEYS)
    elif b.dtype == tl.float32:
        a_high, b_high, small = _small_terms(a, b, OWNS_KEYS)
        result = tl.dot(a_high, b_high, small, input_precision="tf32")
        if a.shape[1] > LONG:
            # Truncation shrinks a long sum. Run again from minus the result, and it errs as much
            # in the other direction: what is left over is twice the error.
            result += 0.5 * tl.dot(a_high, b_high, small - result, input_precision="tf32")
    else:
        result = tensor_core_dot(a, b, None)
    return result


@triton.jit
def accumulate(acc: tl.tensor, p: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Tensor cores truncate their running sum, so float32's is kept outside them."""
    if rows.dtype == tl.float32:
        acc += product(p, rows)
    else:
        acc = tensor_core_dot(p.to(rows.dtype), rows, acc)
    return acc


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * _LOG2_E)


@triton.jit
def finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from logits, given their maximum or lse: that is -inf if they all are."""
    return tl.where(row_max == NEG_INF, 0.0, row_max)


@triton.jit
def bias(
    table_ptr: tl.tensor, layout: Layout, head: tl.tensor, axes: PerAxis,
    own_corner: PerAxis, corner: PerAxis, visible: tl.tensor,
    OWN: tl.constexpr, OTHER: tl.constexpr, OWNS_KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each pair of tokens that meet, the entry at key - query + size - 1."""
    centre = table_ptr + tl.cast(head, tl.int64) * layout.head
    zero: PerAxis = ()
    apart: PerAxis = ()  # a position times the table's stride could overflow; a difference cannot
    for i in tl.static_range(len(axes)):
        centre += (axes[i].size - 1) * layout.axes[i]
        zero, apart = zero + (0,), apart + (corner[i] - own_corner[i],)
    own = distances(layout.axes, zero, OWN)[:, None]
    other = distances(layout.axes, apart, OTHER)[None, :]
    if OWNS_KEYS:
        own, other = -own, -other
    return _gather(centre - own, other, visible)


@triton.constexpr_function
def _gather_ptx(dtype: tl.dtype, offset: tl.dtype) -> tuple[str, str]:
    """The code and its constraints. $0 is the result; $1, $2 and $3 are `_gather`'s arguments."""
    bits, is_narrow = dtype.primitive_bitwidth, offset == tl.int32
    minus_infinity, widen = {
        "fp32": ("0xff800000", "mov.b32 $0, x"),
        "fp16": ("0xfc00", "cvt.f32.f16 $0, x"),
        "bf16": ("0xff80", "mov.b32 $0, {0, x}"),
    }[dtype.name]
    code = f"""{{
        .reg .pred p; .reg .b64 address; .reg .b{bits} x;
        setp.ne.b32 p, $3, 0;
        mad.{"wide.s32" if is_narrow else "lo.s64"} address, $2, {bits // 8}, $1;
        mov.b{bits} x, {minus_infinity};
        @p ld.global.nc.b{bits} x, [address];
        {widen};
    }}"""
    return code, "=r,l,r,r" if is_narrow else "=r,l,l,r"


@triton.jit
def _gather(rows: tl.tensor, columns: tl.tensor, valid: tl.tensor) -> tl.tensor:
    """What `rows + columns` point to, as float32; -inf where not wanted.

    `tl.load` would take every element through shared memory on its way to the logits' registers.
    """
    if IS_INTERPRETED:
        values = tl.load(rows + columns, valid, other=NEG_INF).to(tl.float32)
    else:
        PTX: tl.constexpr = _gather_ptx(rows.dtype.element_ty, columns.dtype)
        operands = [rows.to(tl.int64), columns, valid.to(tl.int32)]
        values = tl.inline_asm_elementwise(PTX[0], PTX[1], operands, tl.float32, True, 1)
    return values


@triton.jit
def _in_windows(
    products: tl.tensor, scale: tl.tensor, windows: Windows, corner: PerAxis, TILE: tl.constexpr
) -> tl.tensor:
    """The last axis's mask is added, which joins the scaling in one instruction."""
    LAST: tl.constexpr = len(TILE) - 1
    result = tl.fma(
        products, scale, tl.where(in_window_along(windows, corner, TILE, LAST), 0.0, NEG_INF)
    )
    if LAST > 0:
        result = tl.where(in_window(windows, corner, TILE, LAST), result, NEG_INF)
    return result


@triton.jit
def logits(
    own: tl.tensor, other: tl.tensor, scale: tl.tensor, own_valid: tl.tensor, valid: tl.tensor,
    rpb_ptr: tl.tensor | None, rpb_layout: Layout, head: tl.tensor,
    coord: TileCoord, windows: Windows, corner: PerAxis, axes: PerAxis,
    OWN: tl.constexpr, OTHER: tl.constexpr, OWNS_KEYS: tl.constexpr, MASKED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A row for each own token; -inf where the query does not see the key."""
    result = product(own, tl.trans(other), OWNS_KEYS)
    if rpb_ptr is not None:
        visible = in_window(windows, corner, OTHER, len(OTHER)) & own_valid[:, None]
        own_corner = coord.corner
        added = bias(
            rpb_ptr, rpb_layout, head, axes, own_corner, corner, visible, OWN, OTHER, OWNS_KEYS
        )
        result = tl.fma(result, scale, added)
    else:
        result = _in_windows(result, scale, windows, corner, OTHER)
    if MASKED:
        unmasked = own_valid[:, None] if OWNS_KEYS else by_column(valid)[None, :]
        result = tl.where(unmasked, result, NEG_INF)
    return result


@triton.jit
def by_column(x: tl.tensor) -> tl.tensor:
    """Returns `x`, a loaded vector that is to be broadcast down a tile. Behind a reduction, one
    thread loads each element; otherwise the compiler has every thread load all its columns."""
    return tl.reduce(x[:, None], 1, _first)


@triton.jit
def _first(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a


@triton.jit
def plain_logits(
    own: tl.tensor, other: tl.tensor, scale: tl.tensor, valid: tl.tensor, OWNS_KEYS: tl.constexpr
) -> tl.tensor:
    """Those of extra keys, which have neither window nor bias."""
    return tl.where(valid[None, :], product(own, tl.trans(other), OWNS_KEYS) * scale, NEG_INF)
