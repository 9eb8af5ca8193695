"""A backward that reads each tensor once and computes each score once."""
