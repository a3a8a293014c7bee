"""Tensor maps, which take a tensor's role to its name in the checkpoint."""

from collections.abc import Mapping

Shape = tuple[int, ...]


def module(role: str, name: str, *, bias: bool = True) -> dict[str, str]:
    """The entries of a tensor map for a linear layer or a norm."""
    return {role: f"{name}.weight"} | ({f"{role}.bias": f"{name}.bias"} if bias else {})


def shapes_by_name(
    names: Mapping[str, str], roles: Mapping[str, Shape], layers: int
) -> dict[str, Shape]:
    biases = {f"{role}.bias": shape[:1] for role, shape in roles.items()}
    return {
        name.format(layer): biases.get(role) or roles[role]
        for role, name in names.items()
        for layer in range(layers)
    }
