"""The top-k suite."""

PACKAGE = "rafters.selection"
