"""A run: how it starts, its step, its files, and what it reports."""
