"""Pure JAX: arrays and traced functions in, arrays out."""
