"""The fast Hadamard transform."""
