"""A density fitted to an event's samples, which stands in for them where they run out."""
