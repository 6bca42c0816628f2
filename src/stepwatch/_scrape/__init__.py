"""The metrics endpoint: families of series, their text, and the two ways to serve it."""
