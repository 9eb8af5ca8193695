"""The Hadamard suite."""

PACKAGE = "rafters.linalg.hadamard"
