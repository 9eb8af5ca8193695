// Softmax of rows that fit in the registers of a cluster of CLUSTER blocks. The warps exchange
// their partials once, through distributed shared memory. One read, one write; bound by memory.
// Holding a row in a cluster is the design of quack.
#include "math.cuh"

extern "C" __global__ void __maxnreg__(REGISTERS) softmax_cluster(Tensors tensors, Arguments args) {
  extern __shared__ u64 partials[];  // one for each warp of the cluster
  __shared__ Mbarrier arrived;
  const u32 thread = blockIdx.x % CLUSTER * blockDim.x + threadIdx.x;
  const int warps = CLUSTER * warp_count();
  if (threadIdx.x == 0) arrived.init(1);
  cluster_arrive();

  const Slice slice(Row(args, blockIdx.x / CLUSTER), args.width, thread);
  pdl_wait();
  Softmax softmax(args.scale, slice.load(tensors.inputs));
  const Partial row =
      softmax.reduce().cluster_reduce<CLUSTER>(args.scale, partials, arrived, thread, warps);
  softmax.write(tensors.output, slice, row);
}
