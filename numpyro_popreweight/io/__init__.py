"""Files: events, fits and results."""
