"""Checkpoints, and the formats that plait imports and exports."""
