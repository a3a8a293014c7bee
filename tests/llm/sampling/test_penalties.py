"""Penalties against their definition, as requests come, grow and go."""

import random
from array import array
from collections import Counter

import pytest
import torch
import transformers

from chiasm.core.generation import Sampling
from chiasm_llm.messages import Submit
from chiasm_llm.rank.sampling import penalties
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Chunk, Draft, Step

VOCAB = 700
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def sequence(prompt, resumed=(), **sampling):
    tokens = array("i", [*prompt, *resumed]).tobytes()
    submit = Submit(0, tokens, b"", len(prompt), 10**6, [], Sampling(**sampling), frozenset())
    return SequenceState(submit, 64, has_state=False)


def step_of(sequences):
    return Step(
        {}, [Chunk(each, 0, 1, 0, array("i"), array("i"), True, True) for each in sequences]
    )


def defined(each, logits):
    sampling = each.sampling
    repetition = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    logits = repetition(torch.tensor([each.tokens]), logits[None])[0]
    for token, count in Counter(each.tokens[each.prompt_tokens :]).items():
        logits[token] -= sampling.presence_penalty + sampling.frequency_penalty * count
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    return logits


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("row_stride", [VOCAB, VOCAB + 5])
def test_each_row_gets_its_own_penalties(row_stride, device):
    rng, table, running = random.Random(0), penalties.Penalties(), []
    torch.manual_seed(0)
    for _ in range(80):
        if len(running) < 2 or rng.random() < 0.3:
            running.append(
                sequence(
                    rng.choices(range(VOCAB), k=rng.choice([1, 320, 900])),
                    rng.choices(range(9), k=rng.choice([0, 7])),
                    repetition_penalty=rng.choice([1, 0.5, 1.7]),
                    presence_penalty=rng.choice([0, 1.5]),
                    frequency_penalty=rng.choice([0, -0.3]),
                    logit_bias=rng.choice([{}, {0: -1, 2: 5}]),
                )
            )
        batch = rng.sample(running, rng.randint(1, len(running)))
        before = torch.randn(len(batch), row_stride)
        logits = before.to(device, copy=True)[:, :VOCAB]
        table.apply(step_of(batch), logits)
        expected = torch.stack(list(map(defined, batch, before[:, :VOCAB])))
        torch.testing.assert_close(logits.cpu(), expected)
        for each in batch:
            each.tokens.append(rng.randrange(rng.choice([9, VOCAB])))
        if rng.random() < 0.25:
            running.pop(rng.randrange(len(running))).ended = True


@pytest.mark.parametrize("device", DEVICES)
def test_a_drafts_rows_get_the_bits_that_one_step_after_another_would(device):
    settings = dict(repetition_penalty=1.7, presence_penalty=0.4, frequency_penalty=0.3)
    settings |= dict(logit_bias={3: 1.5}, banned_sequences=[[9, 3, 0, 5]])
    drafting, plain = (sequence([1, 2, 3], [4, 9], **settings) for _ in range(2))
    draft, step = [3, 0, 4, 3, 8], step_of([drafting])
    step.chunks[0].draft = Draft("ngram", draft)
    together = torch.randn(len(draft) + 1, VOCAB, device=device)
    one_by_one, table = together.clone(), penalties.Penalties()
    table.apply(step, together)
    for row, token in zip(one_by_one, [*draft, 0], strict=True):
        table.apply(step_of([plain]), row[None])
        plain.tokens.append(token)
    assert torch.equal(together, one_by_one) and together[2, 5] < -1e29


def test_a_step_uploads_only_what_its_newest_token_changed(monkeypatch):
    each = sequence([n % VOCAB for n in range(50_000)], repetition_penalty=1.1, presence_penalty=1)
    table, logits, uploaded = penalties.Penalties(), torch.zeros(1, VOCAB), []
    table.apply(step_of([each]), logits)
    each.tokens.append(3)

    def upload(values, _):
        uploaded.append(values.size)
        return torch.from_numpy(values)

    monkeypatch.setattr(penalties, "upload", upload)
    table.apply(step_of([each]), logits)
    assert 0 < sum(uploaded) <= 10
