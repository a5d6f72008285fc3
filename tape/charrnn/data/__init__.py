"""From files to batches: reading text, lists and tables, and turning them into ids."""
