"""What the mixture-of-experts kernels take."""

from dataclasses import dataclass

from chiasm_kernels.quantized import Weight


@dataclass(frozen=True)
class ExpertWeights:
    """The experts of one layer that this rank holds, and how tokens are routed."""

    # [experts held, 2 * width, hidden]: each gate's rows, then its up projection's.
    gate_up: Weight
    # [experts held, hidden, width]
    down: Weight
    # The number of the first expert held, and how many there are on all ranks.
    first: int
    total: int
    per_token: int
    # Whether the chosen experts' probabilities are scaled to add up to 1.
    normalize: bool

    @property
    def held(self) -> int:
        return self.gate_up.shape[0]
