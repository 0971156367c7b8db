"""The typed config schema, its loader and the shipped presets."""
