// P and dS, which the query pass saves for the key pass where they are smaller than a token. The
// key pass then reads neither K nor V, and computes two products instead of four.
//
// A query has a slot for each key of its window, with that pair's P and dS. Along each axis the
// slot is the key's position modulo the window's size, so all queries have a key in the same one.
// On a wrapped axis it is the position as the query sees it, which may lie past either end.
#pragma once
#include "../window.cuh"
#include "operands.cuh"

using Slot = Pack<T, 2>;

__device__ inline u32 slot_offset(u32 row, u32 column) {
  row += wraps(ROWS) * SIZE[ROWS], column += wraps(COLUMNS) * SIZE[COLUMNS];
  return (row % SIZE[ROWS] * SIZE[COLUMNS] + column % SIZE[COLUMNS]) * Slot::BYTES;
}
