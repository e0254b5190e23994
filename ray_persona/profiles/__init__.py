"""Aggregation of post scores into the profiles of users, periods and groups."""
