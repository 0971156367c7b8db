"""Measurements of plait beside its peers. Run each as `python -m benchmarks.NAME`."""
