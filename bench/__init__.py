"""Benchmarks. This directory has the commands and what they share: timers, tables and results."""
