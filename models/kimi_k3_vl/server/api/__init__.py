"""One module for each HTTP API, and what they share."""
