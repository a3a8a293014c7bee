"""Sampling settings, against transformers' logits and its own logits processors."""

import json
import shutil
from collections import Counter

import pytest
import torch
import transformers

from tests.support.gateways import END, ask, gateway_beside, spelled
from tests.support.pictures import picture, user, words
from tests.support.reference import LOGPROB_TOLERANCE
from tests.support.servers import eventually, failure_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's view of /v1/completions

QUESTION = [user(words(7, 40))]
# Makes a few tokens so likely that an answer would repeat them, which gives penalties work to do.
LIKED = {300: 6.0, 301: 6.0, 302: 5.5}


@pytest.fixture(autouse=True)
def ends_idle(server):
    yield
    server.wait_until_idle()


def ids_of(server, **fields):
    return ask(server, QUESTION, **{"max_tokens": 24} | fields).choices[0].token_ids


@torch.inference_mode()
def logits_of(reference, answer):
    """The ids before each token of the answer, and the logits that it was sampled from."""
    prompt = reference.inputs(QUESTION)["input_ids"]
    ids = torch.cat([prompt, torch.tensor([answer])], 1)
    model = reference.model
    logits = model.lm_head(model.model.language_model(input_ids=ids).last_hidden_state)[0]
    return [(ids[:, :n], logits[n - 1].clone()) for n in range(prompt.shape[1], ids.shape[1])]


@pytest.mark.parametrize(
    "fields",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": 0.7},
        {"presence_penalty": 1.5, "frequency_penalty": -0.2},
        {"repetition_penalty": 3},
        {"repetition_penalty": 0.4},
    ],
    ids=str,
)
def test_penalties_and_bias(server, reference, fields):
    answer = ids_of(server, logit_bias=LIKED, **fields)
    assert answer != ids_of(server, logit_bias=LIKED) != ids_of(server)
    repetition = transformers.RepetitionPenaltyLogitsProcessor(
        float(fields.get("repetition_penalty", 1))
    )
    for count, (before, logits) in enumerate(logits_of(reference, answer)):
        logits = repetition(before, logits[None])[0]
        for token, bias in LIKED.items():
            logits[token] += bias
        for token, times in Counter(answer[:count]).items():
            logits[token] -= fields.get("presence_penalty", 0)
            logits[token] -= fields.get("frequency_penalty", 0) * times
        assert logits.max() - logits[answer[count]] < 1e-3


def test_min_p_keeps_the_tokens_that_transformers_keeps(server, reference):
    answer = ids_of(server, temperature=1, min_p=0.3, seed=1, max_tokens=60)
    keep = transformers.MinPLogitsWarper(0.3 - 1e-3)
    steps = list(zip(logits_of(reference, answer), answer, strict=True))
    assert all(keep(before, logits[None])[0, token].isfinite() for (before, logits), token in steps)
    assert any(logits.argmax() != token for (_, logits), token in steps)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0, "top_p": 0},
        {"temperature": 0.0001, "top_k": -1},
        {"temperature": 1, "top_p": 0.0001, "top_k": 0},
    ],
    ids=str,
)
def test_edges_are_greedy(server, fields):
    assert ids_of(server, seed=0, **fields) == ids_of(server)


def test_stop_token_ids(server, reference):
    answer = ids_of(server)
    at = next(n for n in range(3, 24) if answer[n] > 255 and answer[n] not in answer[:n])
    for kept in (False, True):
        fields = {"stop_token_ids": [answer[at]], "include_stop_str_in_output": kept}
        (choice,) = ask(server, QUESTION, max_tokens=24, **fields).choices
        assert (choice.token_ids, choice.finish_reason) == (answer[: at + 1], "stop")
        assert choice.message.content == spelled(reference, answer[: at + kept])


def test_min_tokens_holds_off_stop_tokens_and_stop_strings(server, reference):
    answer = ids_of(server, logit_bias={END: 100}, ignore_eos=False, min_tokens=5)
    assert answer == [*ids_of(server)[:5], END]
    word = spelled(reference, [300])
    (choice,) = ask(server, QUESTION, logit_bias={300: 100}, stop=word, min_tokens=3).choices
    assert (choice.message.content, choice.finish_reason) == (3 * word, "stop")


def test_bad_words_of_one_token_and_of_several(server, reference):
    first, second = (spelled(reference, [token]) for token in (300, 301))
    liked = {"logit_bias": {300: 100, 301: 80, 302: 60}, "max_tokens": 4}
    assert ids_of(server, bad_words=[first.strip()], **liked) == [301] * 4
    assert ids_of(server, bad_words=[first + first], **liked) == [300, 301] * 2
    assert ids_of(server, bad_words=[first + first, first + second], **liked) == [300, 302] * 2


def test_n_answers_are_those_of_consecutive_seeds_and_share_one_encoding(server):
    question, fields = [user(picture(901), "Hi")], {"temperature": 1, "seed": 5}
    calls = server.encoder_info().calls
    reply = ask(server, question, n=3, **fields)
    assert server.encoder_info().calls == calls + 1
    alone = [ask(server, question, temperature=1, seed=seed) for seed in (5, 6, 7)]
    assert [choice.index for choice in reply.choices] == [0, 1, 2]
    assert [c.token_ids for c in reply.choices] == [r.choices[0].token_ids for r in alone]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        alone[0].usage.prompt_tokens,
        24,
    )
    texts = [""] * 3
    for chunk in ask(server, question, n=3, stream=True, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert texts == [choice.message.content for choice in reply.choices]


def test_leaving_cancels_all_n_answers(server):
    with ask(server, QUESTION, n=4, max_tokens=7000, stream=True):
        eventually(lambda: server.load().running == 4)
    eventually(lambda: not server.load().running, timeout_s=5)


def test_defaults_come_from_the_generation_config(server, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "tuned")
    tuned = {"temperature": 0.5, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2}
    (folder / "generation_config.json").write_text(json.dumps(tuned | {"max_new_tokens": 12}))
    with gateway_beside(server, folder) as gateway:
        unset = {"temperature": None, "max_tokens": None, "seed": 1}
        assert ids_of(gateway, **unset) == ids_of(server, seed=1, max_tokens=12, **tuned)
        assert ids_of(gateway, temperature=0, repetition_penalty=1) == ids_of(server)
    (folder / "generation_config.json").write_text('{"top_p": 7}')
    assert "top_p" in failure_of("chiasm_gateway", folder, f"--host=unix:{tmp_path}/s")


def complete(server, prompt, **fields):
    options = {"temperature": 0} | fields
    extra = {"ignore_eos": True, "return_token_ids": True}
    return server.client.completions.create(
        model="tiny", prompt=prompt, extra_body=extra, **options
    )


def test_a_raw_prompt_is_answered_as_its_messages_are(server, reference):
    chat = ask(server, QUESTION, max_tokens=16)
    ids, text = chat.prompt_token_ids, spelled(reference, chat.prompt_token_ids)
    for prompt in (text, ids):
        reply = complete(server, prompt, logprobs=2)
        (choice,) = reply.choices
        assert (reply.object, reply.usage.prompt_tokens) == ("text_completion", len(ids))
        assert (choice.text, choice.finish_reason) == (chat.choices[0].message.content, "length")
    found, entries = choice.logprobs, chat.choices[0].logprobs.content
    assert found.tokens == [entry.token for entry in entries]
    assert found.token_logprobs == pytest.approx(
        [e.logprob for e in entries], abs=LOGPROB_TOLERANCE
    )
    assert found.text_offset == [len("".join(found.tokens[:n])) for n in range(16)]
    assert [max(top.values()) for top in found.top_logprobs] == found.token_logprobs


def test_several_prompts_with_n_and_echo(server):
    prompts = [words(1, 3), words(2, 4)]
    reply = complete(server, prompts, n=2, echo=True)
    expected = [
        prompt + complete(server, prompt).choices[0].text for prompt in prompts for _ in "ab"
    ]
    assert [choice.text for choice in reply.choices] == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 64)
    texts = [""] * 4
    for chunk in complete(server, prompts, n=2, echo=True, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == expected


@pytest.mark.parametrize(
    "body, param",
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [2048]}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": ["a"] * 65, "n": 2}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": [[1], [1] * 9000], "stream": True}, None),
    ],
)
def test_a_bad_raw_request(server, body, param):
    response = server.http.post("/v1/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
