"""Using a trained network: writing text with it, and scoring text."""
