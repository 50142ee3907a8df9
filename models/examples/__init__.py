"""Whole programs on the Python package, from a model's name on the Hugging Face Hub."""
