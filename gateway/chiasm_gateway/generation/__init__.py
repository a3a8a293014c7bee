"""The path that all protocols share, from a request to the text of its answers."""
