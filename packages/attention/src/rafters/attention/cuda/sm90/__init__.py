"""Large windows, on Hopper's tensor cores."""
