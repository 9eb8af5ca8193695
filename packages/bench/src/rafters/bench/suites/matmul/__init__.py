"""The matmul suite."""

PACKAGE = "rafters.linalg.matmul"
