// Splits both float32 operands into float16 halves, laid out as halves.cuh says.
//
// A cluster takes a strip of STRIP lines, and its warps share the depth. Each thread keeps its
// patch in registers while the cluster agrees on each line's scale, so the operands are read once,
// unless the depth takes several rounds. Memory bounds it.
#include <rafters/cluster.cuh>

#include "halves.cuh"

namespace matmul {

constexpr int LENGTH = 8;
constexpr int DEPTH_LANES = WARP * PATCH_LINES / STRIP;

struct Tensors {
  const float *a, *b;
  char* scratch;
};

struct Operand {
  i64 lines;
  Batch batch;
  Strides strides;
  i64 halves_offset, scales_offset;  // in the scratch memory
};

struct Arguments {
  i64 depth, rounds, cluster, strips_of_a;
  Operand a, b;
};

__device__ inline float power_of_two(int exponent) { return __int_as_float(exponent + 127 << 23); }

__device__ inline u32 largest_along_depth(u32 bits) {
#pragma unroll
  for (int step = DEPTH_LANES / 2; step > 0; step /= 2) {
    bits = max(bits, __shfl_xor_sync(ALL_LANES, bits, step));
  }
  return bits;
}

// From each thread's peaks to the cluster's. They are the bits of magnitudes, so NaN is largest.
__device__ inline void share_peaks(u32 (&peaks)[PATCH_LINES], u32* of_block, u32 blocks) {
  const u32 depth_lane = lane_index() % DEPTH_LANES;
  of_block += lane_index() / DEPTH_LANES * PATCH_LINES;
#pragma unroll
  for (int i = 0; i < PATCH_LINES; ++i) {
    peaks[i] = largest_along_depth(peaks[i]);
    if (depth_lane == 0) atomicMax(of_block + i, peaks[i]);
  }
  cluster_sync();
  for (u32 rank = depth_lane; rank < blocks; rank += DEPTH_LANES) {
    const auto theirs = load_from_peer<PATCH_LINES>(rank, reinterpret_cast<float*>(of_block));
#pragma unroll
    for (int i = 0; i < PATCH_LINES; ++i) peaks[i] = max(peaks[i], theirs.words[i]);
  }
#pragma unroll
  for (int i = 0; i < PATCH_LINES; ++i) peaks[i] = largest_along_depth(peaks[i]);
  cluster_arrive();
}

// Returns the loss of the faint values. Each counts a little, as scaling it may have underflowed.
__device__ inline u32 store_halves(f16* target, const float (&values)[LENGTH], float scale) {
  constexpr float UNIT = LOSS_UNIT * LOW_SCALE;
  Pack<f16, LENGTH> highs, lows;
  float loss = 0;
#pragma unroll
  for (int k = 0; k < LENGTH; k += 2) {
    const float scaled[] = {values[k] * scale, values[k + 1] * scale};
    const auto high = Pack<f16, 2>::from(scaled);
    const float rest[] = {(scaled[0] - high[0]) * LOW_SCALE, (scaled[1] - high[1]) * LOW_SCALE};
    const auto low = Pack<f16, 2>::from(rest);
    highs.words[k / 2] = high.words[0], lows.words[k / 2] = low.words[0];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const bool is_faint = values[k + j] != 0 && fabsf(scaled[j]) < FAINT;
      loss += is_faint ? fmaxf(fabsf(rest[j] - low[j]), UNIT / LENGTH) : 0;
    }
  }
  store(target, highs);
  store(target + HALF_RUN, lows);
  return __float2uint_ru(loss * (1 / UNIT));
}

template <int RUNS>
__device__ void split_strip(const float* source, char* scratch, const Operand& operand, u32 strip,
                            const Arguments& arguments, u32* peaks_of_block) {
  const u32 blocks = arguments.cluster, rounds = REREADS ? arguments.rounds : 1;
  const u32 strips = (operand.lines + STRIP - 1) / STRIP, matrix = strip / strips;
  const i64 line = strip % strips * STRIP + lane_index() / DEPTH_LANES * PATCH_LINES;
  const i64 lines_left = operand.lines - line, place = matrix * operand.lines + line;
  const u32 warp = blockIdx.x % blocks * warp_count() + warp_index();
  const u32 first = (warp * DEPTH_LANES + lane_index() % DEPTH_LANES) * LENGTH;
  const u32 round_depth = blocks * warp_count() * DEPTH_LANES * LENGTH;
  const u32 padded_depth = (arguments.depth + HALF_RUN - 1) / HALF_RUN * HALF_RUN;
  const Strides& strides = operand.strides;
  source += operand.batch.offset(matrix, strides) + line * strides.line;
  f16* halves = reinterpret_cast<f16*>(scratch + operand.halves_offset) + place * 2 * padded_depth;
  LineScale* scales = reinterpret_cast<LineScale*>(scratch + operand.scales_offset) + place;

  // Find the peaks. The rounds go backwards, so that the first one's patch stays.
  await_previous_kernel();
  Patch<LENGTH> patch;
  u32 peaks[PATCH_LINES] = {};
#pragma unroll 1
  for (u32 round = rounds; round-- > 0;) {
    const i64 k = first + round * round_depth;
    patch.template read<RUNS>(source + k * strides.step, strides, lines_left, arguments.depth - k);
#pragma unroll
    for (int i = 0; i < PATCH_LINES; ++i) {
#pragma unroll
      for (float value : patch.values[i]) {
        peaks[i] = max(peaks[i], __float_as_uint(value) & 0x7fffffff);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < PATCH_LINES; ++i) {
    if (first == 0 && i < lines_left) scales[i].loss = 0;
  }
  share_peaks(peaks, peaks_of_block, blocks);
  release_next_kernel();

  float scale[PATCH_LINES];
#pragma unroll
  for (int i = 0; i < PATCH_LINES; ++i) {
    const int exponent = int(peaks[i] >> 23) - 127, half = max(exponent - 13 >> 1, -63);
    scale[i] = power_of_two(-2 * half);
    if (first == 0 && i < lines_left) {
      scales[i].root = exponent == 128 ? not_a_number() : power_of_two(half);
    }
  }

#pragma unroll 1
  for (u32 k = first; k < padded_depth;) {
    f16* target = halves + k / HALF_RUN * HALF_RUN + k;
#pragma unroll
    for (int i = 0; i < PATCH_LINES; ++i) {
      if (i >= lines_left) break;
      const u32 loss = store_halves(target + i64(2 * i) * padded_depth, patch.values[i], scale[i]);
      if (loss) atomicAdd(&scales[i].loss, loss);
    }
    if (!REREADS || (k += round_depth) >= padded_depth) break;
    patch.template read<RUNS>(source + k * strides.step, strides, lines_left, arguments.depth - k);
  }
  cluster_wait();  // no block leaves while another reads its peaks
}

}  // namespace matmul

extern "C" __global__ void __launch_bounds__(config::REREADS ? 512 : 1024)
    matmul_split(matmul::Tensors tensors, const __grid_constant__ matmul::Arguments arguments) {
  using namespace matmul;
  __shared__ alignas(16) u32 peaks[STRIP];
  if (threadIdx.x < STRIP) peaks[threadIdx.x] = 0;
  __syncthreads();
  const u32 strip = blockIdx.x / u32(arguments.cluster), strips_of_a = arguments.strips_of_a;
  if (strip < strips_of_a) {
    split_strip<A_RUNS>(tensors.a, tensors.scratch, arguments.a, strip, arguments, peaks);
  } else {
    split_strip<B_RUNS>(tensors.b, tensors.scratch, arguments.b, strip - strips_of_a, arguments,
                        peaks);
  }
}
