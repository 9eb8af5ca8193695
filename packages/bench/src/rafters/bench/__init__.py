"""Workloads, baselines, the timer and the `rafters` command. Importing this does not import torch."""
