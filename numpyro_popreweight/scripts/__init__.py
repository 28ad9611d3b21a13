"""Finding the weights in a model that sums over the events' samples itself."""
