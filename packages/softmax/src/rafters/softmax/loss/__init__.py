"""Cross-entropy and log-probabilities, from logits or from the layer that makes them."""
