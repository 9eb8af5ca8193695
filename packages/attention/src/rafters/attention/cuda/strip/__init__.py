"""Forward and backward for small windows, with `mma.sync`."""
