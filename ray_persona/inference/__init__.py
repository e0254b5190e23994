"""The one path from text to scores."""
