"""Requests to `LlmService` itself, and what transformers makes of the same prompts."""

import base64
import itertools
from dataclasses import dataclass, field

import torch

from chiasm.v1 import llm_pb2

TOLERANCE = 0.005


@dataclass
class Answer:
    """One request's updates, joined."""

    scores: list = field(default_factory=list)
    tokens: list = field(default_factory=list)
    last: object = None

    @property
    def ids(self):
        return [update.token_id for update in self.tokens]

    @property
    def cached(self):
        return self.tokens[0].prefill.cached_tokens


def exchange(server, *submits):
    """Sends them all at once, so that they share steps."""
    answers = [Answer() for _ in submits]
    messages = [llm_pb2.GenerateRequest(request_id=n, submit=s) for n, s in enumerate(submits)]
    for response in server.llm.Generate(iter(messages), timeout=120):
        for update in response.updates:
            answer = answers[update.request_id]
            answer.scores += update.prompt_logprobs
            answer.tokens += [update] if update.HasField("token_id") else []
            answer.last = update
    return answers


class Prompt:
    """A conversation, as the reference's processor spells it."""

    def __init__(self, reference, messages):
        self._reference, self._inputs = reference, reference.inputs(messages)
        self.ids = self._inputs["input_ids"][0].tolist()
        parts = [part for message in messages for part in message["content"]]
        urls = [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]
        self._images = [{"data": base64.b64decode(url.partition(",")[2])} for url in urls]
        self._spans, position = [], 0
        for token, run in itertools.groupby(self.ids):
            length = len(list(run))
            if token == reference.model.config.image_token_id:
                self._spans.append(
                    {"image": len(self._spans), "position": position, "length": length}
                )
            position += length

    def submit(self, max_tokens=3, adapter="", **sampling):
        return llm_pb2.Submit(
            prompt_ids=self.ids,
            images=self._images,
            spans=self._spans,
            max_tokens=max_tokens,
            adapter=adapter,
            sampling={"top_logprobs": 3} | sampling,
        )

    @torch.inference_mode()
    def logprobs(self):
        """[positions but the last, vocabulary]"""
        self._reference.model.model.rope_deltas = None
        return self._reference.model(**self._inputs).logits[0, :-1].log_softmax(-1)

    def answer_logprobs(self, answer):
        return self._reference.logprobs(self._inputs, answer.ids)

    def check(self, answer, tolerance=TOLERANCE):
        """Asserts that the answer's log-probabilities, and any scores, are the reference's."""
        assert answer.last.finish_reason, answer.last
        entries = [update.logprobs for update in answer.tokens]
        _compare(entries, answer.ids, self.answer_logprobs(answer), tolerance)
        if answer.scores:
            expected = self.logprobs()
            _compare(answer.scores, self.ids[1:], expected, tolerance)
            own = expected.gather(1, torch.tensor(self.ids[1:])[:, None])
            ranks = torch.tensor([entry.rank for entry in answer.scores])
            assert ((expected > own + 2 * tolerance).sum(1) < ranks).all()
            assert (ranks <= (expected > own - 2 * tolerance).sum(1)).all()


def _compare(entries, ids, expected, tolerance):
    listed = torch.tensor([[own, *e.top_ids] for own, e in zip(ids, entries, strict=True)])
    actual = torch.tensor([[entry.logprob, *entry.top_logprobs] for entry in entries])
    assert (actual - expected.gather(1, listed)).abs().max() < tolerance
    best = expected.topk(listed.shape[1] - 1).values
    assert torch.allclose(actual[:, 1:], best, rtol=0, atol=tolerance)
