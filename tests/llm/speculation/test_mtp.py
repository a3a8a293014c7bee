"""The MTP layer's guesses, against its published equations on transformers' own modules."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import qwen
from chiasm.core.errors import FatalError
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.mtp import with_mtp
from chiasm.options import LlmOptions
from chiasm_llm.rank.builder import RunnerBuilder
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.mtp import MtpDrafts
from chiasm_llm.speculation.odds import Odds
from tests.support import drafts
from tests.support.in_process import services_in_process
from tests.support.pictures import picture, user, words
from tests.support.reference import Reference
from tests.support.repacking import fused_experts
from tests.support.submissions import Prompt, exchange

TOKENS = 20


class Oracle:
    """The layer, as vLLM and SGLang compute it, after one prompt and its answer."""

    def __init__(self, model, reference, prompt, answer):
        self.model, self.text = reference.model, reference.model.model.language_model
        self.mtp = qwen.mtp_module(self.model)
        stored = load_file(model / "model.safetensors")
        stored = {name[4:]: tensor for name, tensor in stored.items() if name.startswith("mtp.")}
        if "layers.0.mlp.gate.weight" in stored:
            stored = fused_experts(stored)
        self.mtp.load_state_dict(stored)

        def record(_, __, given, result):
            self.embeddings, self.positions = given["inputs_embeds"][0], given["position_ids"][-3:]
            self.hidden = result.last_hidden_state[0]

        with self.text.register_forward_hook(record, with_kwargs=True):
            prompt.answer_logprobs(answer)

    @torch.inference_mode()
    def regrets(self, tokens, guess):
        """How far each token of a guess after `tokens` is from the layer's best logit."""
        mtp, embed, length = self.mtp, self.text.embed_tokens.weight, len(tokens) - 1
        following = torch.cat([self.embeddings[1:length], embed[tokens[-1:]]])
        hidden = self.hidden[:length]
        for token in guess:
            halves = mtp.pre_fc_norm_embedding(following), mtp.pre_fc_norm_hidden(hidden)
            x = mtp.fc(torch.cat(halves, 1))[None]
            angles = self.text.rotary_emb(x, self.positions[..., : len(hidden)])
            result = mtp.norm(mtp.layers[0](x, angles))[0, -1:]
            logits = self.model.lm_head(result)[0]
            yield float(logits.max() - logits[token])
            following, hidden = torch.cat([following, embed[[token]]]), torch.cat([hidden, result])


@pytest.mark.parametrize(
    "shape, tp, overlap", [("tiny-qwen3.5", 2, True), ("tiny-qwen3.5-moe", 1, False)]
)
def test_the_layer_guesses_as_published_and_changes_no_answer(
    shape, tp, overlap, tmp_path, monkeypatch
):
    qwen.write(shape, model := tmp_path / "model", mtp=True)
    reference, guesses, complete = Reference(model), [], MtpDrafts.complete

    def recording(self, *arguments):
        complete(self, *arguments)
        guesses.extend(
            (list(s.tokens), guess) for s, guess in self._guesses.items() if not s.canary
        )

    monkeypatch.setattr(MtpDrafts, "complete", recording)
    # A random layer is never right, and would soon not be asked.
    monkeypatch.setattr(Odds, "chances", lambda _, run, count, least: [0.99] * min(count, 5))
    prompt = Prompt(reference, [user(words(1, 9), picture(1, 256, 256), "Why?")])
    options = {"tp": tp, "overlap": overlap, "draft_sources": "prediction,mtp"}
    with services_in_process(model, prefix_caching=False, **options) as server:
        (alone,) = exchange(server, prompt.submit(TOKENS))
        (predicted,) = drafts.predicting([prompt.submit(TOKENS)], [alone])
        together = exchange(server, predicted, prompt.submit(TOKENS))
    prompt.check(alone)
    drafts.assert_same(together, [alone, alone])
    assert drafts.accepted(together[0])

    oracle = Oracle(model, reference, prompt, alone)
    assert {len(guess) for _, guess in guesses} == {1, 2, 3}
    for tokens, guess in {
        (*tokens, None, *guess): (tokens, guess) for tokens, guess in guesses
    }.values():
        assert max(oracle.regrets(tokens, guess)) < 1e-3


@pytest.mark.parametrize(
    "shape, message",
    [("tiny", "only Qwen3.5 models"), ("tiny-qwen3.5", "lacks tensors: mtp.* take mtp out")],
)
def test_a_model_without_the_layer_is_refused(shape, message, write_checkpoint):
    with pytest.raises(FatalError, match=message):
        checkpoint = Checkpoint.open(str(write_checkpoint(shape)))
        RunnerBuilder(
            checkpoint,
            with_mtp(describe(checkpoint)),
            LlmOptions(),
            Group(0, ["cpu"], ""),
            torch.device("cpu"),
            torch.float32,
        ).load()
