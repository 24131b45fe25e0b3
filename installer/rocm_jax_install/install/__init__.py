"""The engine: from a request to an active, verified generation."""
