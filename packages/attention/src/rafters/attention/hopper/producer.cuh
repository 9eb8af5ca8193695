// The warpgroup that knows the geometry. One thread has the copy engine fetch each tile, and
// each thread tells the consumers about one row of the queries.
#pragma once
#include "masks.cuh"

static_assert(QUERIES == WARPGROUP);
constexpr u32 PRODUCER_BARRIER = CONSUMERS + 1;  // each consumer has one of its own

struct Producer {
  const Arguments& arguments;
  Maps maps;
  u32* tickets;
  Shared& shared;
  QueryRing::Place query_place = {};
  KeyRing::Place key_place = {};

  __device__ void run() {
    for (u32 number = blockIdx.x; number < arguments.jobs; number = after(number)) {
      const Job job(number, arguments);
      if (job.exists()) fetch(job);
    }
    shared.query_ring.await_empty(query_place);
    if (is_loader()) shared.steps[query_place.stage] = 0, shared.query_ring.claim(query_place, 0);
    shared.query_ring.mark_written(query_place);
  }

 private:
  __device__ bool is_loader() const { return threadIdx.x == 0; }

  // Jobs at a border are shorter. Tickets even that out, and keep the jobs that run at once close
  // together, so that L2 holds their keys.
  __device__ u32 after(u32 number) {
    if (!tickets) return number + gridDim.x;
    await_threads<WARPGROUP>(PRODUCER_BARRIER);
    if (is_loader()) shared.ticket = draw_ticket(tickets);
    await_threads<WARPGROUP>(PRODUCER_BARRIER);
    return gridDim.x + uniform(shared.ticket);
  }

  // In the order of their use: values come one tile behind keys.
  __device__ void fetch(const Job& job) {
    const Row row(threadIdx.x, job);
    Tile tile = job.first_tile();
    fetch_keys(tile, job, row);
    fetch_queries(job, row);
#pragma unroll 1
    for (int left = job.steps - 1; left >= 0; --left) {
      const Tile next = job.after(tile);
      if (left > 0) fetch_keys(next, job, row);
      start_stage(tile, job, maps.v, arguments.v, maps.more_v, arguments.more_v);
      end_stage();
      tile = next;
    }
  }

  __device__ void fetch_queries(const Job& job, const Row& row) {
    shared.query_ring.await_empty(query_place);
    if (is_loader()) {
      int corner[RANK];
#pragma unroll
      for (int a = 0; a < RANK; ++a) corner[a] = job.query_corner(a);
      Mbarrier* barrier = shared.query_ring.claim(query_place, arguments.queries * D * sizeof(T));
      load<RANK>(shared.queries[query_place.stage], maps.q, job.offset(arguments.q, job.head),
                 corner, job.batch, barrier);
      shared.steps[query_place.stage] = job.steps;
    }
    shared.targets[query_place.lap][query_place.stage][threadIdx.x] = row.target;
    shared.query_ring.mark_written(query_place);
    query_place.advance();
  }

  __device__ void fetch_keys(const Tile& tile, const Job& job, const Row& row) {
    start_stage(tile, job, maps.k, arguments.k, maps.more_k, arguments.more_k);
    shared.seen[key_place.stage][threadIdx.x] = row.seen(tile, shared, arguments);
    end_stage();
  }

  __device__ void start_stage(const Tile& tile, const Job& job, const TensorMap& map,
                              const Offsets& offsets, const TensorMap& more_map,
                              const Offsets& more_offsets) {
    shared.key_ring.await_empty(key_place);
    if (!is_loader()) return;
    Mbarrier* barrier = shared.key_ring.claim(key_place, arguments.keys * D * sizeof(T));
    auto& stage = shared.stages[key_place.stage];
    if (config::HAS_MORE && tile.is_additional) {
      load<1>(stage, more_map, job.key_head * more_offsets.head, tile.corner, job.batch, barrier);
    } else {
      load<RANK>(stage, map, job.offset(offsets, job.key_head), tile.corner, job.batch, barrier);
    }
  }

  __device__ void end_stage() {
    shared.key_ring.mark_written(key_place);
    key_place.advance();
  }

  template <int AXES, int BYTES>
  __device__ static void load(char (&boxes)[BOXES][BYTES], const TensorMap& map, int offset,
                              const int* corner, int batch, Mbarrier* barrier) {
    int at[5] = {offset, 0, 0, 0, batch};
#pragma unroll
    for (int a = 0; a < AXES; ++a) at[AXES - a] = corner[a];
#pragma unroll
    for (int i = 0; i < BOXES; ++i, at[0] += BOX_ROW_BYTES / sizeof(T)) {
      load_box(shared_address(boxes[i]), map, at, barrier);
    }
  }
};
