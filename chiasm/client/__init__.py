"""The client of a gateway, which `ask`, `batch` and `pipeline()` share."""
