// The product on Hopper's tensor cores: of float16, bfloat16, TF32, or split float32.
//
// A block stays on its SM and takes tile after tile. One thread copies 128 bytes of each line per
// stage into a ring, and CONSUMERS warpgroups multiply 64 rows each. The blocks of a cluster take
// tiles below one another, and each fetches its share of B for all. The tensor cores bound it, and
// in long runs the power that they draw.
#include "results.cuh"

namespace matmul {

constexpr int ROWS = 64 * CONSUMERS, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int A_BYTES = ROWS * BOX_ROW_BYTES, STAGE_BYTES = A_BYTES + COLUMNS * BOX_ROW_BYTES;
constexpr int STAGE_DEPTH = BOX_ROW_BYTES / sizeof(Element);

static_assert(SEGMENT % Sums::ROUND == 0, "a segment is whole rounds");
static_assert(!SPLIT || COMPENSATED || SLOTS * SLOT_BYTES >= Sum::SIZE * WARP * sizeof(float),
              "the slots hold the third sum");

struct Tensors {
  const void *a, *b;  // read through their maps
  Result* out;
  char* scratch;
};

// For a tensor with a map, the batch strides count steps along the map's third axis.
struct Arguments {
  Product product;
  i64 tasks, cluster_rows, tile_columns, band;
  Places places;
};

struct alignas(BOX_ALIGNMENT) Shared {
  char stages[STAGES][STAGE_BYTES];
  char slots[CONSUMER_WARPS][SLOTS * SLOT_BYTES];
  Ring<STAGES, CLUSTER> ring;
};

using Place = Ring<STAGES, CLUSTER>::Place;

// A task is a cluster's tiles. Tasks go down a band of rows before they go right, so that those
// which run together find their operands in L2.
__device__ inline Corner tile_of(u32 task, const Arguments& arguments) {
  const u32 rows = arguments.cluster_rows, columns = arguments.tile_columns, band = arguments.band;
  const u32 matrix = task / (rows * columns), in_matrix = task % (rows * columns);
  const u32 top = in_matrix / (band * columns) * band, height = min(band, rows - top);
  const u32 in_band = in_matrix - top * columns;
  const u32 row = (top + in_band % height) * CLUSTER + blockIdx.x % CLUSTER;
  return {matrix, row * ROWS, in_band / height * COLUMNS};
}

// Whole rounds. Past the depth, the copy engine gives zeros.
__device__ inline u32 stages_of(const Product& product) {
  constexpr u32 ROUND_DEPTH = Sums::ROUND * STAGE_DEPTH;
  return (u32(product.depth) + ROUND_DEPTH - 1) / ROUND_DEPTH * Sums::ROUND;
}

template <bool TRANSPOSED, int LINES, int BLOCKS>
__device__ void fetch(u32 target, const TensorMap& map, int line, int k, int z, Mbarrier* barrier) {
  if constexpr (TRANSPOSED) {
    static_assert(LINES % 64 == 0, "a transposed box holds 64 lines");
#pragma unroll
    for (int i = 0; i < LINES; i += 64) {
      broadcast_box<BLOCKS>(target + i * BOX_ROW_BYTES, map, line + i, k, z, barrier);
    }
  } else {
    broadcast_box<BLOCKS>(target, map, k, line, z, barrier);
  }
}

__device__ inline void produce(Shared& shared, const Arguments& arguments, const TensorMap& a,
                               const TensorMap& b) {
  constexpr int SHARE = COLUMNS / CLUSTER;
  const Product& product = arguments.product;
  const u32 first_column = blockIdx.x % CLUSTER * SHARE, stages = stages_of(product);
  Place place;
  for (u32 task = blockIdx.x / CLUSTER; task < u32(arguments.tasks); task += gridDim.x / CLUSTER) {
    const Corner tile = tile_of(task, arguments);
    const int a_z = product.batch.offset(tile.matrix, product.a);
    const int b_z = product.batch.offset(tile.matrix, product.b);
    await_previous_kernel();
#pragma unroll 1
    for (u32 k = 0; k < stages * STAGE_DEPTH; k += STAGE_DEPTH, place.advance()) {
      Mbarrier* barrier = shared.ring.claim(place, STAGE_BYTES);
      const u32 stage = shared_address(shared.stages[place.stage]);
      fetch<A_TRANSPOSED, ROWS, 1>(stage, a, tile.row, k, a_z, barrier);
      fetch<B_TRANSPOSED, SHARE, CLUSTER>(stage + A_BYTES + first_column * BOX_ROW_BYTES, b,
                                          tile.column + first_column, k, b_z, barrier);
    }
  }
  release_next_kernel();
}

__device__ inline void sum_tile(Sums& sums, Shared& shared, Place& place, u32 stages, u32 warp) {
  const A a(shared_address(shared.stages) + warp / 4 * 64 * BOX_ROW_BYTES);
  const B b(shared_address(shared.stages) + A_BYTES);
  u32 left = stages;
  do {
    const u32 segment = SEGMENT > 0 ? min(left, u32(SEGMENT)) : left;
    u32 previous = 0, i = 0;
#pragma unroll 1
    do {
#pragma unroll
      for (int in_round = 0; in_round < Sums::ROUND; ++in_round, ++i) {
        const u32 bytes = place.stage * STAGE_BYTES;
        const bool continues = in_round > 0 || i > 0;
        shared.ring.await(place);
        sums.add(a.plus_bytes(bytes), b.plus_bytes(bytes), continues, in_round);
        if (continues) shared.ring.leave(previous);
        previous = place.stage;
        place.advance();
      }
    } while (i < segment);
    await_steps<0>();
    shared.ring.leave(previous);
    sums.settle({left == stages, left == segment, shared_address(shared.slots[warp])});
    left -= segment;
  } while (left > 0);
}

__device__ inline void consume(Shared& shared, const Tensors& tensors, const Arguments& arguments,
                               const TensorMap& out, u32 warp) {
  const Product& product = arguments.product;
  Place place;
  await_previous_kernel();
  for (u32 task = blockIdx.x / CLUSTER; task < u32(arguments.tasks); task += gridDim.x / CLUSTER) {
    Corner corner = tile_of(task, arguments);
    corner.row += warp * WARP_ROWS;
    Sums sums;
    sum_tile(sums, shared, place, stages_of(product), warp);

    if constexpr (SPLIT) {
      const Places& places = arguments.places;
      const LineScale* rows = places.rows.of(tensors.scratch, product, corner.matrix);
      const LineScale* columns = places.columns.of(tensors.scratch, product, corner.matrix);
      if (!unscale_if_sure(sums.total, corner, product, rows, columns)) {
        const u32 work = unscale(sums.total, corner, product, rows, columns);
        if (work && lane_index() == 0) atomicAdd(&places.verdict(tensors.scratch).work, work);
      }
    }
    const i64 matrix = product.batch.offset(corner.matrix, product.out);
    const u32 slots = shared_address(shared.slots[warp]);
    if constexpr (STORES_BOXES) {
      store_boxes(sums.total, corner, out, matrix, slots);
    } else {
      store_elements(sums.total, corner, product, tensors.out + matrix, slots);
    }
  }
  if (STORES_BOXES && lane_index() == 0) await_stored_boxes<0>();
}

// An otherwise idle warp measures the crowd of leaders.cuh. The groups turn from tile to tile, so
// that lines which are large at regular intervals still reach them all.
__device__ inline void measure_crowd(char* scratch, const Arguments& arguments) {
  const Product& product = arguments.product;
  const Places& places = arguments.places;
  float largest = 0;
  await_previous_kernel();
  for (u32 task = blockIdx.x / CLUSTER; task < u32(arguments.tasks); task += gridDim.x / CLUSTER) {
    const Corner tile = tile_of(task, arguments);
    const u32 turn = tile.matrix + tile.row / ROWS + tile.column / COLUMNS;
    const u32 turned = (lane_index() + turn) % WARP;
    const auto size = [&](const Places::Scales& scales, u32 first, u32 count, u32 end) {
      const LineScale* lines = scales.of(scratch, product, tile.matrix);
      float size = 0;
#pragma unroll
      for (u32 i = 0; i < count; i += WARP) {
        if (first + turned + i < end) size = fmaxf(size, lines[first + turned + i].size);
      }
      return size;
    };
    const float row = size(places.rows, tile.row, ROWS, product.rows);
    const float column = size(places.columns, tile.column, COLUMNS, product.columns);
    largest = fmaxf(largest, largest_of_group(row, column));
  }
  atomicMax(places.verdict(scratch).largest_of_groups + lane_index(), __float_as_uint(largest));
}

}  // namespace matmul

extern "C" __global__ void __launch_bounds__((config::CONSUMERS + 1) * rafters::WARPGROUP, 1)
    matmul_wgmma(matmul::Tensors tensors, const __grid_constant__ matmul::Arguments arguments,
                 const __grid_constant__ rafters::TensorMap a,
                 const __grid_constant__ rafters::TensorMap b,
                 const __grid_constant__ rafters::TensorMap out) {
  using namespace matmul;
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const u32 warp = uniform(warp_index());
  const bool produces = threadIdx.x == CONSUMER_WARPS * WARP;
  if (threadIdx.x == 0) shared.ring.init(CONSUMER_WARPS);
  if (produces) prefetch(a), prefetch(b), prefetch(out);
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_arrive(), cluster_wait();

  if (warp >= CONSUMER_WARPS) {
    if constexpr (CONSUMERS > 1) shrink_registers<40>();
    if (produces) produce(shared, arguments, a, b);
    if (SPLIT && warp == CONSUMER_WARPS + 1) measure_crowd(tensors.scratch, arguments);
    __syncwarp();
  } else {
    if constexpr (CONSUMERS > 1) grow_registers<232>();
    consume(shared, tensors, arguments, out, warp);
  }
  // No block leaves while another may still arrive on its barriers.
  if constexpr (CLUSTER > 1) cluster_arrive(), cluster_wait();
}
