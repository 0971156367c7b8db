"""Measuring a model with the forward pass alone."""
