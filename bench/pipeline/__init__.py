"""Benchmarks of the pipeline from keypoints to poses, and its triangulation baseline."""
