"""The population's likelihood, and its posterior."""
