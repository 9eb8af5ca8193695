"""The softmax suite."""
