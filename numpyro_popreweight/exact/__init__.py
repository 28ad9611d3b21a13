"""Exact answers. They import none of the code that they check."""
