"""Draws tokens from logits, under a temperature, top-k, top-p and min-p."""
