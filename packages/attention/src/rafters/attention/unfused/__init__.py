"""Neighborhood attention in two steps, with its scores in memory between them."""
