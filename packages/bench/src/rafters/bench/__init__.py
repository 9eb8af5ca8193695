"""Workloads, baselines, timers and the `rafters` command. Importing this does not import torch."""
