"""Rows from JSON, tables and Parquet, and the examples that they stand for."""
