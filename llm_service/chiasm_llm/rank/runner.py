"""Launches plans on one rank's device. Nothing here waits for the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from chiasm.planning.memory import SCORED_ROWS
from chiasm_llm.rank.cache import Cache
from chiasm_llm.rank.inputs import Inputs, Packer, Shape, StepHeader
from chiasm_llm.rank.model.decoder import Activations, Decoder


class ModelRunner:
    """Runs the decoder on plans. Its buffers never move, so that CUDA graphs can read them."""

    def __init__(
        self,
        decoder: Decoder,
        packer: Packer,
        cache: Cache,
        deepstack_levels: int,
        on_progress: Callable[[], None],
    ) -> None:
        self.packer = packer
        self.cache = cache
        self._decoder = decoder
        self._on_progress = on_progress
        spec, like, tokens = decoder.spec, decoder.embedding, packer.shapes()[0].tokens
        self._plan = like.new_zeros(packer.capacity(spec.max_positions), dtype=torch.int32)
        self._activations = Activations(
            like.new_zeros(tokens, spec.hidden, dtype=torch.float32),
            like.new_zeros(tokens, deepstack_levels, spec.hidden, dtype=torch.float32),
            like.new_zeros(tokens, decoder.last_mixer_width),
        )
        self._sampled = like.new_zeros(packer.row_buckets[-1], dtype=torch.int32)
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Inputs, Tensor]] = {}

    def forward(
        self,
        plan: Tensor,
        fill: Callable[[Tensor, Tensor], None] | None = None,
        score: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """Returns the step's rows of logits.

        On rank 0, `fill` writes image rows into the embeddings, and into the DeepStack inputs.
        `score` takes the logits of the plan's scored rows, a few at a time.
        """
        header, decoder = StepHeader.of(plan), self._decoder
        on_device = self._plan[: len(plan)]
        on_device.copy_(plan.pin_memory() if on_device.is_cuda else plan, non_blocking=True)
        if header.copies:
            self.cache.copy_blocks(*plan[-2 * header.copies :].view(2, -1).tolist())
        captured = self._graphs.get(header.shape)
        inputs = captured[1] if captured else Inputs.of(self._plan, header.shape)

        residual, deepstack, _ = rows = self._buffers(header.shape)
        first_id = decoder.shard.vocab.start
        decoder.kernels.embed(residual, inputs.tokens, self._sampled, decoder.embedding, first_id)
        if fill is not None:
            fill(residual, deepstack.zero_())
        # Each row is zero on all ranks but one, so this sum also hands out the image rows.
        decoder.group.sum(residual)
        if captured:
            graph, _, hidden = captured
            graph.replay()
            self._on_progress()
        else:
            hidden = decoder.forward(rows, inputs, self.cache, self._on_progress)
        end = len(plan) - 2 * header.copies
        for start in range(end - header.scored, end, SCORED_ROWS):
            wanted = on_device[start : min(end, start + SCORED_ROWS)]
            # In a step of decoding chunks, every row has its hidden state already.
            has_all = not header.shape.query_blocks
            logits = decoder.logits(
                hidden[wanted] if has_all else decoder.finish(rows, inputs, wanted)
            )
            if score is not None:
                score(logits)
            self._on_progress()
        padded = self.packer.padded(header.logit_rows)
        if not header.shape.query_blocks and header.logit_rows < header.tokens:
            hidden = hidden.index_select(0, inputs.last_rows[:padded])
        return decoder.logits(hidden[:padded])[: header.logit_rows]

    def share_tokens(self, rows: int, tokens: Tensor | None = None) -> None:
        """Every rank feeds rank 0's sampled tokens to the next step, on the device."""
        if tokens is not None:
            self._sampled[:rows] = tokens
        self._decoder.group.copy_from_first(self._sampled[:rows])

    def warm_up(self, shapes: list[Shape], *, capture: bool) -> None:
        """Runs each shape once, so that nothing compiles later, and records its graph."""
        pool = torch.cuda.graph_pool_handle() if capture else None
        for shape in shapes:
            self.forward(self.packer.blank(shape))
            if capture:
                graph, inputs = torch.cuda.CUDAGraph(), Inputs.of(self._plan, shape)
                # NCCL's own threads go on calling CUDA meanwhile.
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                    hidden = self._decoder.forward(
                        self._buffers(shape), inputs, self.cache, self._on_progress
                    )
                self._graphs[shape] = (graph, inputs, hidden)

    def _buffers(self, shape: Shape) -> Activations:
        return Activations(*(buffer[: shape.tokens] for buffer in self._activations))
