"""The forward for large windows, on Hopper's tensor cores."""
