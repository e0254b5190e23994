"""Readers of containers: each parses one file format into batches of rows."""
