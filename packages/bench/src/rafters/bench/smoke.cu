// The kernel that `rafters info` compiles, to show that the installation can.
struct Tensors {
  float* x;
};

extern "C" __global__ void smoke_test(Tensors tensors, float value) {
  tensors.x[threadIdx.x] = value;
}
