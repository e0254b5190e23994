"""Reading of input files in any supported format as one table of posts."""
