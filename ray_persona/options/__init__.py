"""Validation and parsing of user options."""
