"""Each event's posterior given the population, and catalogs predicted from it."""
