"""Chiasm: a server for vision-language models.

Only the names in `__all__` are public. Every submodule except `chiasm.v1` is internal.
"""

__version__ = "0.1.0"

__all__ = ["__version__"]
