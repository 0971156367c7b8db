"""Parameters, the forward and backward passes, generation and model files."""
