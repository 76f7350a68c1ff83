"""Benchmarks of whole networks, on the ops and on plain PyTorch."""
