"""The gradients."""
