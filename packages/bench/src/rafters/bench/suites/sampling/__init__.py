"""The suite of the sampler."""

PACKAGE = "rafters.selection.sampling"
