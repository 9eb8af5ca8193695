// A tensor's strides, as geometry.py gives them.
#pragma once

// In elements. For a tensor that is loaded in tiles, in steps along its tensor map's last axis, or
// without TMA in units of ACCESS_BYTES.
struct Strides {
  i64 batch, head, axes[3];
};
