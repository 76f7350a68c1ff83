"""Benchmarks of single ops: cases, plain-PyTorch baselines and roofline limits."""
