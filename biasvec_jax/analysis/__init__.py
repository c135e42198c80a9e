"""Statistics over a result store."""
