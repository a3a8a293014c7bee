"""Speculative decoding: sources of guesses, and the choice of those that a step verifies."""
