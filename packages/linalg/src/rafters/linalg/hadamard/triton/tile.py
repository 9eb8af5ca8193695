"""One pass of the transform, on a tile that is read once and written once.

A tile has a row for each of the base's, padded to ROWS, and SEGMENTS runs of 2^BITS columns side
by side. passes.py defines the terms. The compiler decides how values move between the stages, and
that bounds the speed.
"""

import triton
import triton.language as tl

from rafters.core.triton_rows import addresses, known_multiple, row_offset
from rafters.linalg.hadamard.triton import codes

STEP = tl.constexpr(16)  # rows of the source in one product


@triton.jit
def butterflies(x: tl.tensor, FIRST: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    """Sums and differences along bits FIRST to END - 1 of the column."""
    shape: tl.constexpr = x.shape
    size: tl.constexpr = x.numel
    for bit in tl.static_range(FIRST, END):
        x = tl.reshape(x, (size >> bit + 1, 2, 1 << bit))
        low, high = tl.split(tl.permute(x, 0, 2, 1))
        x = tl.permute(tl.join(low + high, low - high), 0, 2, 1)
    return tl.reshape(x, shape)


@triton.jit
def hadamard_tile(
    source: tl.tensor, target: tl.tensor, signs: tl.tensor, base: tl.tensor, scales: tl.tensor,
    count: tl.tensor, width: tl.tensor, sizes: tl.tuple, source_strides: tl.tuple,
    target_strides: tl.tuple, column_strides: tl.tuple, sign_stride: tl.tensor,
    base_strides: tl.tuple, pre_scale: tl.tensor, post_scale: tl.tensor, RESULT: tl.constexpr,
    ORDER: tl.constexpr, ROWS: tl.constexpr, SEGMENTS: tl.constexpr, BITS: tl.constexpr,
    SKIPPED: tl.constexpr, GAP: tl.constexpr, SOURCE_PACK: tl.constexpr, TARGET_PACK: tl.constexpr,
    PADS: tl.constexpr, TRUNCATES: tl.constexpr, INVERSE: tl.constexpr, GROUP: tl.constexpr,
    INT8: tl.constexpr, POW2: tl.constexpr,
) -> None:  # fmt: skip
    index = tl.arange(0, SEGMENTS << BITS)[None, :]
    segments = tl.program_id(0).to(tl.int64) * SEGMENTS + index // (1 << BITS)
    columns = (index % (1 << BITS)).to(tl.int64)
    if GAP:
        columns = columns % (1 << SKIPPED) + columns // (1 << SKIPPED) * (1 << SKIPPED + GAP)
    starts = row_offset(segments, sizes, column_strides)
    starts = known_multiple(starts, 1 << (SKIPPED if GAP else BITS))
    rows = tl.arange(0, ROWS)[:, None].to(tl.int64)

    y = tl.zeros((ROWS, SEGMENTS << BITS), tl.float32)
    for first in range(0, ORDER, STEP):
        terms = first + tl.arange(0, 1 if base is None else STEP).to(tl.int64)
        read = columns + terms[:, None] * (1 << BITS + GAP)
        mask = (segments < count) & (terms[:, None] < ORDER)
        if PADS:
            mask &= starts + read < known_multiple(width, SOURCE_PACK)
        pointers = addresses(source, segments, read, sizes, source_strides, SOURCE_PACK)
        x = tl.load(pointers, mask, other=0.0).to(tl.float32)
        if signs is not None and not INVERSE:
            x *= tl.load(signs + (starts + read) * sign_stride, mask, other=0).to(tl.float32)
        if base is None:
            y = x * pre_scale
        else:
            pointers = base + rows * base_strides[0] + terms[None, :] * base_strides[1]
            exists = (rows < ORDER) & (terms[None, :] < ORDER)
            entries = tl.load(pointers, exists, other=0).to(tl.float32) * pre_scale
            # TF32 holds 16-bit values exactly. The fma keeps each product's sum apart.
            exact: tl.constexpr = "ieee" if source.dtype.element_ty == tl.float32 else "tf32"
            y = tl.fma(tl.dot(entries, x, input_precision=exact), 1.0, y)
    y = butterflies(y, SKIPPED, BITS) * post_scale

    written = columns + rows * (1 << BITS + GAP)
    mask = (segments < count) & (rows < ORDER)
    if TRUNCATES:
        mask &= starts + written < known_multiple(width, TARGET_PACK)
    if signs is not None and INVERSE:
        y *= tl.load(signs + (starts + written) * sign_stride, mask, other=0).to(tl.float32)
    result = codes.rounded(y, RESULT)

    if GROUP:
        COUNT: tl.constexpr = (SEGMENTS << BITS) // GROUP
        groups = tl.reshape(result.to(tl.float32), (ROWS, COUNT, GROUP))
        scale = codes.scale_of(tl.max(codes.magnitudes(groups), 2), INT8, POW2)
        result = tl.reshape(codes.encode(groups, scale[:, :, None], INT8), y.shape)
        target = target.to(tl.pointer_type(tl.int8))
        # Segments are consecutive, so a group's first element has this index in the tensor.
        group_start = tl.arange(0, COUNT)[None, :] * GROUP
        segment = tl.program_id(0).to(tl.int64) * SEGMENTS + group_start // (1 << BITS)
        flat = (segment * ORDER + rows) * (1 << BITS) + group_start % (1 << BITS)
        tl.store(scales + flat // GROUP, scale, (segment < count) & (rows < ORDER))
    tl.store(addresses(target, segments, written, sizes, target_strides, TARGET_PACK), result, mask)
