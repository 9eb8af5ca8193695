"""The softmax suite."""

PACKAGE = "rafters.softmax"
