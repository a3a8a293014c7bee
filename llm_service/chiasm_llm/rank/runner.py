"""Launches plans on one rank's device. Nothing here waits for the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from chiasm.planning.memory import SCORED_ROWS
from chiasm_llm.rank.cache import Cache
from chiasm_llm.rank.inputs import Inputs, Packer, Shape, StepHeader
from chiasm_llm.rank.model.decoder import Activations, Decoder


class _Pass(NamedTuple):
    """What the MTP layer needs of a forward pass."""

    header: StepHeader
    inputs: Inputs
    embeddings: Tensor
    hidden: Tensor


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
        self.has_mtp = decoder.mtp is not None
        self._last_pass: _Pass | None = None
        # The MTP layer's last hidden states, and the tokens that it guessed from them.
        self._guessed: tuple[Tensor, Tensor] | None = None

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
        header, decoder, on_device = StepHeader.of(plan), self._decoder, self._upload(plan)
        if header.copies:
            self.cache.copy_blocks(*plan[-2 * header.copies :].view(2, -1).tolist())
        captured = self._graphs.get(header.shape)
        inputs = captured[1] if captured else Inputs.of(self._plan, header.shape)

        residual, deepstack, _ = rows = self._buffers(header.shape)
        self._embed(residual, inputs.tokens, self._sampled)
        if fill is not None:
            fill(residual, deepstack.zero_())
        # Each row is zero on all ranks but one, so this sum also hands out the image rows.
        decoder.group.sum(residual)
        embeddings = residual.clone() if decoder.mtp else None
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
        if embeddings is not None:
            self._last_pass = _Pass(header, inputs, embeddings, hidden)
        return decoder.logits(self._for_logits(hidden, header, inputs))[: header.logit_rows]

    def predict(self) -> Tensor:
        """Runs the MTP layer over the last step, whose tokens must have been shared.

        Returns, for each row of logits, its guess at the token after the one sampled there.
        """
        assert self._last_pass
        (header, inputs, embeddings, hidden), self._last_pass = self._last_pass, None
        every = torch.arange(len(embeddings), dtype=torch.int32, device=embeddings.device)
        if header.shape.query_blocks:
            hidden = self._decoder.finish(self._buffers(header.shape), inputs, every)
        # A row's next token is in the next row, or else was sampled from it. After an accepted
        # draft token the two agree, and after a rejected one only the sampled one is right.
        following, sampled = (
            embeddings.roll(-1, 0),
            torch.empty_like(embeddings[: header.logit_rows]),
        )
        self._embed(sampled, -1 - every[: header.logit_rows], self._sampled)
        following[inputs.last_rows[: header.logit_rows]] = self._decoder.group.sum(sampled)
        return self._run_mtp(following, hidden, header, inputs)

    def predict_further(self, plan: Tensor) -> Tensor:
        """Runs an `mtp_only` step, in which the token -1 - n continues the last guesses' row n."""
        assert self._guessed
        header, (hidden, guesses) = StepHeader.of(plan), self._guessed
        self._upload(plan)
        inputs = Inputs.of(self._plan, header.shape)
        embeddings = torch.empty_like(self._buffers(header.shape).residual)
        self._embed(embeddings, inputs.tokens, guesses)
        hidden = hidden.index_select(0, (-1 - inputs.tokens).clamp_(min=0))
        return self._run_mtp(self._decoder.group.sum(embeddings), hidden, header, inputs)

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
            if self.has_mtp:
                self.predict()
            if capture:
                graph, inputs = torch.cuda.CUDAGraph(), Inputs.of(self._plan, shape)
                # NCCL's own threads go on calling CUDA meanwhile.
                with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                    hidden = self._decoder.forward(
                        self._buffers(shape), inputs, self.cache, self._on_progress
                    )
                self._graphs[shape] = (graph, inputs, hidden)

    def _run_mtp(
        self, embeddings: Tensor, hidden: Tensor, header: StepHeader, inputs: Inputs
    ) -> Tensor:
        """Without a CUDA graph: the host launches one layer while the device runs the model's."""
        mtp, rows = self._decoder.mtp, self._buffers(header.shape)
        assert mtp
        rows = rows._replace(mixed=hidden.new_empty(len(hidden), mtp.decoder.last_mixer_width))
        hidden = mtp.forward(embeddings, hidden, rows, inputs, self.cache)
        hidden = self._for_logits(hidden, header, inputs)
        self._guessed = hidden, self._decoder.logits(hidden).argmax(1).int()
        return self._guessed[1][: header.logit_rows]

    def _upload(self, plan: Tensor) -> Tensor:
        on_device = self._plan[: len(plan)]
        return on_device.copy_(plan.pin_memory() if on_device.is_cuda else plan, non_blocking=True)

    def _embed(self, out: Tensor, tokens: Tensor, sampled: Tensor) -> None:
        decoder = self._decoder
        decoder.kernels.embed(out, tokens, sampled, decoder.embedding, decoder.shard.vocab.start)

    def _for_logits(self, hidden: Tensor, header: StepHeader, inputs: Inputs) -> Tensor:
        """Of what a decoder's `forward` returned, the rows of `last_rows`, and some padding."""
        padded = self.packer.padded(header.logit_rows)
        if not header.shape.query_blocks and header.logit_rows < header.tokens:
            return hidden.index_select(0, inputs.last_rows[:padded])
        return hidden[:padded]

    def _buffers(self, shape: Shape) -> Activations:
        return Activations(*(buffer[: shape.tokens] for buffer in self._activations))
