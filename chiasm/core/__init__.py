"""What every other package builds on: errors, limits, sampling parameters and media headers."""
