// The kernel that `rafters info` compiles, to show that the installation can.
struct Tensors {
  float* x;
};

struct Arguments {
  float value;
};

extern "C" __global__ void smoke_test(Tensors tensors, Arguments arguments) {
  tensors.x[threadIdx.x] = arguments.value;
}
