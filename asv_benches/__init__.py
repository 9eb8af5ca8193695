"""asv benchmarks: thin classes over `rafters.bench`. No module here imports torch at its top."""

REPLAYED = "_RAFTERS_REPLAYED"
"""The environment variable in which `replay.py` names a run that it has checked."""
