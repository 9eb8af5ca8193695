"""`python -m rafters`."""

from rafters.bench.cli import app

if __name__ == "__main__":
    app(prog_name="rafters")
