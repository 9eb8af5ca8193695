// Softmax of rows that fit in the registers of a thread block cluster (Hopper). Each warp sends
// its partial to the shared memory of every block of the cluster, in a single exchange. One read,
// one write; bound by memory. Holding a row in a cluster is the design of quack.
//
// Settings:
//   CLUSTER   blocks per row
#include <rafters/cluster.cuh>

#include "math.cuh"

extern "C" __global__ __maxnreg__(REGISTERS) void softmax_cluster(Tensors tensors, Arguments args) {
  extern __shared__ u64 slots[];  // one for each warp of the cluster
  __shared__ Mbarrier arrived;
  const u32 thread = blockIdx.x % CLUSTER * blockDim.x + threadIdx.x;
  const int warps = CLUSTER * warp_count();

  if (threadIdx.x == 0) arrived.init(1);
  cluster_arrive();

  const Share share(tensors, Row(args, blockIdx.x / CLUSTER), args.width, thread);
  await_previous_kernel();
  Work work(args.scale, share.load());
  const u64 partial = work.reduce().encode();

  // All barriers exist by now. No block leaves before its last message has come.
  cluster_wait();
  if (threadIdx.x == 0) arrived.arrive_expecting(warps * sizeof(u64));
  if (lane_index() < CLUSTER) {
    send_to_peer(lane_index(), &slots[thread / WARP], partial, &arrived);
  }
  arrived.wait(0);
  work.write(share, merge(args.scale, slots, warps));
}
