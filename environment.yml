# conda gives the interpreter and the tools. Every Python package comes from the lock, because
# conda-forge's CUDA builds of PyTorch are not the ones that the kernels are measured with.
name: rafters
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pip
  - git
  - make
  - c-compiler  # Triton builds a small launcher
  - cxx-compiler  # torch.compile on the CPU
  - pip:
      - --requirement requirements.lock
      - --editable .
