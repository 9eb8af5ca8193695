"""asv benchmarks: thin classes over `rafters.bench`. No module here imports torch at its top."""
