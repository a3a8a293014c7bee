"""The decoder: its layers, and the loader that reads this rank's slice of their weights."""
