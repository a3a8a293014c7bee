"""Starts, supervises and stops the service processes."""
