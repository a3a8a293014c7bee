"""How large a step may be."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    requests: int
    # Chunks of more than one token.
    prefills: int
    tokens: int
    # The sizes to choose from while answers stream: a step is the gap between their tokens.
    while_decoding: tuple[int, ...]

    def room(self, decodes: int, prompt_tokens: int) -> int:
        """Tokens for prefill, beside `decodes` answers, when the first prompt has this length.

        A prompt is spread over about two steps. A step of answers alone waits for memory, so the
        more steps carry some prefill, the less of the GPU's arithmetic goes unused.
        """
        if not decodes:
            return self.tokens
        fitting = (size for size in self.while_decoding if size >= decodes + prompt_tokens // 2)
        return next(fitting, self.while_decoding[-1]) - decodes


def step_budget(requests: int, *, on_gpu: bool) -> Budget:
    tokens, sizes = (4096, (512, 768, 1024, 1280, 1536)) if on_gpu else (1024, (256,))
    # However many requests decode, a prompt still advances.
    sizes = tuple(max(size, requests + 128) for size in sizes)
    return Budget(requests, 16, max(tokens, *sizes), sizes)
