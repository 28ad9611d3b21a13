"""A traced density as a graph, and the rewrites that make its inner loop short."""
