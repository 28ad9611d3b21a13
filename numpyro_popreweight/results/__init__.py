"""A result's groups, and all that can be read from them without the model."""
