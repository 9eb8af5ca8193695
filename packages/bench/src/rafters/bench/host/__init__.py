"""The host's cost: small calls in a Python loop, and each operator's first call."""
