// Splits two float32 operands into high and low float16 parts, laid out as scaling.cuh says.
//
// A cluster takes a strip of STRIP rows, and its warps share K. Each thread keeps its fragment in
// registers while the cluster reduces the rows' statistics. So the operands are read once, unless K
// takes several rounds (REREADS). Bound by memory.
#include "repair_info.cuh"
#include "row_stats.cuh"

constexpr int FRAGMENT_K = 8;

struct Tensors {
  const float *a, *b;
  char* scratch;
};

struct Operand {
  i64 rows;
  i64 batch[AXES];
  Strides strides;
  i64 parts_offset, scales_offset;  // in the scratch memory
};

struct Arguments {
  i64 k, last_k, rounds, cluster, strips_of_a, repair_info_offset;
  Operand a, b;
};

// Every field but `underflow`, to which other threads add.
__device__ inline void fill_row_scale(RowScale& row, const RowStats& stats, float k_size) {
  constexpr u32 BELOW_FLOAT16 = (1 << 13) - 1;
  const int exponent = root_exponent(stats.amax);
  const float scale = power_of_two(-2 * exponent), amax = __uint_as_float(stats.amax) * scale;
  const float mean = amax <= FLOAT_MAX ? fminf(stats.mean * scale, amax) : amax;
  const RowScale found = RowScale::of<LONG_SUM>(
      exponent, amax, mean, stats.signs * rcp_approx(k_size), stats.amax & BELOW_FLOAT16, k_size);
  row.root_and_crest = found.root_and_crest, row.risky = found.risky, row.weight = found.weight;
}

// Returns the underflow of the tiny values. Each counts a little, as scaling it may have
// underflowed too.
__device__ inline u32 store_split(f16* target, const float (&values)[FRAGMENT_K], float scale) {
  constexpr float UNIT = UNDERFLOW_UNIT * LOW_SCALE;
  Pack<f16, FRAGMENT_K> highs, lows;
  float underflow = 0;
#pragma unroll
  for (int k = 0; k < FRAGMENT_K; k += 2) {
    const float scaled[] = {values[k] * scale, values[k + 1] * scale};
    const auto high = Pack<f16, 2>::from(scaled);
    const float rest[] = {(scaled[0] - high[0]) * LOW_SCALE, (scaled[1] - high[1]) * LOW_SCALE};
    const auto low = Pack<f16, 2>::from(rest);
    highs.words[k / 2] = high.words[0], lows.words[k / 2] = low.words[0];
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const bool is_tiny = values[k + j] != 0 && fabsf(scaled[j]) < TINY;
      underflow += is_tiny ? fmaxf(fabsf(rest[j] - low[j]), UNIT / FRAGMENT_K) : 0;
    }
  }
  st_global(target, highs);
  st_global(target + SPLIT_RUN, lows);
  return __float2uint_ru(underflow * (1 / UNIT));
}

// An operand that cannot be read in aligned packs passes through shared memory. A warp copies its
// 32 x 32 values there along their contiguous axis, so that each instruction reads one run of them.
template <bool IS_MN_MAJOR>
__device__ void read_staged(Fragment<FRAGMENT_K>& fragment, const float* start,
                            const Strides& strides, int rows, int columns) {
  constexpr int PITCH = WARP + 4;
  extern __shared__ RowStats of_warps[][STRIP];
  float* tile = reinterpret_cast<float*>(of_warps[warp_count()]) + warp_index() * WARP * PITCH;
  const int lane = lane_index();
  const int runs = lane < (IS_MN_MAJOR ? rows : columns) ? (IS_MN_MAJOR ? columns : rows) : 0;
  const i64 step = IS_MN_MAJOR ? strides.column : strides.row;
  start += lane * (IS_MN_MAJOR ? strides.row : strides.column);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < WARP; ++i, start = keep_in_register(start + step)) {
    cp_async_if<sizeof(float)>(true, shared_address(tile + i * PITCH + lane), start, i < runs);
  }
  cp_async_commit();
  cp_async_wait<0>();
  __syncwarp();
  const int mn = lane / K_LANES * FRAGMENT_MN, k = lane % K_LANES * FRAGMENT_K;
  fragment.read_packs<IS_MN_MAJOR ? MN_MAJOR : K_MAJOR>([&](int mn_offset, int k_offset) {
    const int row = mn + mn_offset, column = k + k_offset;
    return *reinterpret_cast<Pack<float, 4>*>(
        tile + (IS_MN_MAJOR ? column * PITCH + row : row * PITCH + column));
  });
}

template <int LAYOUT, bool IS_MN_MAJOR>
__device__ void split_strip(const float* source, char* scratch, const Operand& operand, u32 strip,
                            const Arguments& arguments) {
  const u32 blocks = arguments.cluster, rounds = REREADS ? arguments.rounds : 1;
  const u32 strips = (operand.rows + STRIP - 1) / STRIP, matrix = strip / strips;
  const i64 mn = strip % strips * STRIP + lane_index() / K_LANES * FRAGMENT_MN;
  const i64 mn_left = operand.rows - mn, first_row = matrix * operand.rows + mn;
  const u32 warp = blockIdx.x % blocks * warp_count() + warp_index();
  const u32 first = (warp * K_LANES + lane_index() % K_LANES) * FRAGMENT_K;
  const u32 round_k = blocks * warp_count() * K_LANES * FRAGMENT_K;
  const bool is_last = SPLITS_K && (matrix + 1) % u32(operand.batch[0]) == 0;
  const i64 k_end = is_last ? arguments.last_k : arguments.k;
  const u32 padded_k = (arguments.k + SPLIT_RUN - 1) / SPLIT_RUN * SPLIT_RUN;
  const Strides& strides = operand.strides;
  source += batch_offset(matrix, operand.batch, strides.batch) + mn * strides.row;
  f16* parts = reinterpret_cast<f16*>(scratch + operand.parts_offset) + first_row * 2 * padded_k;
  RowScale* scales = reinterpret_cast<RowScale*>(scratch + operand.scales_offset) + first_row;
  const u32 own_row = lane_index() % FRAGMENT_MN;
  const bool writes_scale = warp == 0 && own_row < mn_left;
  const float k_size = u32(k_end);

  // The rounds go backwards, so that the first one's fragment stays in registers.
  pdl_wait();
  Fragment<FRAGMENT_K> fragment;
  const auto read = [&](i64 k) {
    if constexpr (LAYOUT == STRIDED) {
      const int row = lane_index() / K_LANES * FRAGMENT_MN,
                column = lane_index() % K_LANES * FRAGMENT_K;
      read_staged<IS_MN_MAJOR>(fragment, source - row * strides.row + (k - column) * strides.column,
                               strides, mn_left + row, k_end - k + column);
    } else {
      fragment.template read<LAYOUT>(source + k * strides.column, strides, mn_left, k_end - k);
    }
  };
  RowStats row_stats[FRAGMENT_MN] = {};
#pragma unroll 1
  for (u32 round = rounds; round-- > 0;) {
    read(first + round * round_k);
#pragma unroll
    for (int i = 0; i < FRAGMENT_MN; ++i) row_stats[i].add(fragment.values[i], rcp_approx(k_size));
  }
  if (writes_scale) scales[own_row].underflow = 0;
  const RowStats stats = cluster_reduce(row_stats, blocks);
  pdl_launch_dependents();

  __shared__ Pack<float, FRAGMENT_MN> factors[STRIP / FRAGMENT_MN];
  auto& shared_factors = factors[lane_index() / FRAGMENT_MN];
  if (warp_index() == 0) {
    shared_factors.words[own_row] = __float_as_uint(power_of_two(-2 * root_exponent(stats.amax)));
  }
  __syncthreads();
  const auto scale = shared_factors;
  if (writes_scale) fill_row_scale(scales[own_row], stats, k_size);

#pragma unroll 1
  for (u32 k = first; k < padded_k;) {
    f16* target = parts + k / SPLIT_RUN * SPLIT_RUN + k;
#pragma unroll
    for (int i = 0; i < FRAGMENT_MN; ++i) {
      if (i >= mn_left) break;
      const u32 underflow =
          store_split(target + i64(2 * i) * padded_k, fragment.values[i], scale[i]);
      if (underflow) atomicAdd(&scales[i].underflow, underflow);
    }
    if (!REREADS || (k += round_k) >= padded_k) break;
    read(k);
  }
  cluster_wait();
}

extern "C" __global__ void __launch_bounds__(REREADS ? 512 : 1024)
    matmul_split(Tensors tensors, const __grid_constant__ Arguments arguments) {
  const u32 strip = blockIdx.x / u32(arguments.cluster), strips_of_a = arguments.strips_of_a;
  if (strip < strips_of_a) {
    split_strip<A_LAYOUT, A_MN_MAJOR>(tensors.a, tensors.scratch, arguments.a, strip, arguments);
  } else {
    split_strip<B_LAYOUT, B_MN_MAJOR>(tensors.b, tensors.scratch, arguments.b, strip - strips_of_a,
                                      arguments);
  }
  if (blockIdx.x == 0 && warp_index() == 0) {
    reinterpret_cast<RepairInfo*>(tensors.scratch + arguments.repair_info_offset)->clear();
  }
}
