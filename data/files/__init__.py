"""Which files the data is, and what is in them."""
