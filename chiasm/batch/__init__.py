"""`chiasm batch` and `chiasm export`. docs/batch.md describes what they read and write."""
