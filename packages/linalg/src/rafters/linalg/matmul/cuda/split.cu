// Splits both float32 operands into float16 halves, laid out as halves.cuh says.
//
// A cluster takes a strip of STRIP lines, and its warps share the depth. Each thread keeps its
// patch in registers while the cluster surveys each line, so the operands are read once, unless
// the depth takes several rounds. Memory bounds it.
#include "survey.cuh"
#include "verdict.cuh"

namespace matmul {

constexpr int LENGTH = 8;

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
  i64 depth, rounds, cluster, strips_of_a, verdict_offset;
  Operand a, b;
};

__device__ inline float power_of_two(int exponent) { return __int_as_float(exponent + 127 << 23); }

// The line is scaled by 4 to the minus this.
__device__ inline int root_exponent(const Survey& survey) {
  return max(int(survey.peak >> 23) - 127 - 13 >> 1, -63);
}

// All but the loss.
__device__ inline void describe(LineScale& line, const Survey& survey, float depth) {
  const float peak = __uint_as_float(survey.peak), scale = power_of_two(-2 * root_exponent(survey));
  const float lean = survey.signs * reciprocal(depth);
  line.root = peak <= FLOAT_MAX ? power_of_two(root_exponent(survey)) : not_a_number();
  line.dwarfed = dwarfed_sums(peak * scale, survey.mean * scale, lean, depth);
  line.size = line_size(peak, survey.mean, depth);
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
                            const Arguments& arguments) {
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
  const u32 own_line = lane_index() % PATCH_LINES;
  const bool describes = warp == 0 && own_line < lines_left;
  const float depth = u32(arguments.depth);

  // The rounds go backwards, so that the first one's patch stays.
  await_previous_kernel();
  Patch<LENGTH> patch;
  Survey surveys[PATCH_LINES] = {};
#pragma unroll 1
  for (u32 round = rounds; round-- > 0;) {
    const i64 k = first + round * round_depth;
    patch.template read<RUNS>(source + k * strides.step, strides, lines_left, arguments.depth - k);
#pragma unroll
    for (int i = 0; i < PATCH_LINES; ++i) surveys[i].add(patch.values[i], reciprocal(depth));
  }
  if (describes) scales[own_line].loss = 0;
  const Survey survey = pooled(surveys, blocks);
  release_next_kernel();

  __shared__ Pack<float, PATCH_LINES> factors[STRIP / PATCH_LINES];
  auto& shared_factors = factors[lane_index() / PATCH_LINES];
  if (warp_index() == 0) {
    shared_factors.words[own_line] = __float_as_uint(power_of_two(-2 * root_exponent(survey)));
  }
  __syncthreads();
  const auto scale = shared_factors;
  if (describes) describe(scales[own_line], survey, depth);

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
  cluster_wait();
}

}  // namespace matmul

extern "C" __global__ void __launch_bounds__(config::REREADS ? 512 : 1024)
    matmul_split(matmul::Tensors tensors, const __grid_constant__ matmul::Arguments arguments) {
  using namespace matmul;
  const u32 strip = blockIdx.x / u32(arguments.cluster), strips_of_a = arguments.strips_of_a;
  if (strip < strips_of_a) {
    split_strip<A_RUNS>(tensors.a, tensors.scratch, arguments.a, strip, arguments);
  } else {
    split_strip<B_RUNS>(tensors.b, tensors.scratch, arguments.b, strip - strips_of_a, arguments);
  }
  if (blockIdx.x == 0 && warp_index() == 0) {
    Verdict& verdict = *reinterpret_cast<Verdict*>(tensors.scratch + arguments.verdict_offset);
    verdict.largest_of_groups[lane_index()] = 0;
    if (lane_index() == 0) verdict.work = 0;
  }
}
