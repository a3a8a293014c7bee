"""`chiasm batch`. docs/batch.md describes what it reads and writes."""
