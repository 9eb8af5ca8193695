"""The neighborhood attention suite."""

PACKAGE = "rafters.attention"
