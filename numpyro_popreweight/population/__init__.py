"""A user's population, in either form, read as the density of one event given the hyperparameters."""
