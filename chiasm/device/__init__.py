"""Devices, weight files and host-device copies: the only part of `chiasm` that imports torch."""
