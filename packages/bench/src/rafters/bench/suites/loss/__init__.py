"""The suite of cross-entropy and log-probabilities."""

PACKAGE = "rafters.softmax.loss"
