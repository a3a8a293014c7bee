"""How the ranks find each other, and their collectives."""
