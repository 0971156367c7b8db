"""One training step: its objective, its optimizer and its learning rate."""
