"""The output and the lse."""
