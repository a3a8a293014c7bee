"""Which prediction reaches the LLM service, and how its counts come back."""

import contextlib
import threading

import pytest

from benchmarks.documents import A4, pdf_of
from chiasm.core.limits import MAX_PREDICTION_TOKENS
from chiasm.core.media import Document, files
from chiasm.v1.chat_pb2 import ChatRequest
from tests.support.gateways import ask, chat_stub, gateway_in_process, refusal
from tests.support.media import endless_pdf, file_part, numbered_pdf
from tests.support.pictures import user
from tests.support.scripted_llm import ScriptedLlm, scripted_gateway
from tests.support.servers import eventually

ANSWER, GUESS = " 1 2 3", " 1 7 3"


@pytest.fixture(scope="module")
def running(tiny):
    with scripted_gateway(tiny, speculates=True, request_memory_mib=64) as gateway:
        yield gateway


@pytest.fixture
def gateway(running):
    running.llm.say(ANSWER)
    return running


def content(text):
    return {"type": "content", "content": text}


def counts(details):
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def about(pdf, **fields):
    return [{"role": "user", "content": [file_part(pdf, max_dynamic_patch=1, **fields)]}]


def text_layer_sent(gateway, messages, **fields):
    """The answer stays open until the text has come."""
    gateway.llm.hold = 1
    with ask(gateway, messages, stream=True, **fields):
        eventually(lambda: len(gateway.llm.predictions) == fields.get("n", 1))
    return [gateway.llm.tokenizer.decode(ids) for ids in gateway.llm.predictions]


def test_every_form_of_a_prediction_sends_the_same_ids(gateway):
    llm = gateway.llm
    ids, answer = llm.tokenizer.encode([GUESS]), llm.tokenizer.encode([ANSWER])
    right = [a == b for a, b in zip(ids, answer, strict=True)]
    expected = right.count(True), right.count(False)
    assert all(expected)
    parts = [{"type": "text", "text": text} for text in (GUESS[:3], GUESS[3:])]
    for prediction in (content(GUESS), content(parts), {"type": "content", "token_ids": ids}):
        reply = gateway.chat([user("Hi")], prediction=prediction)
        assert counts(reply.usage.completion_tokens_details) == expected
    *_, last = gateway.chat(
        [user("Hi")],
        prediction=content(GUESS),
        n=2,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert counts(last.usage.completion_tokens_details) == tuple(2 * n for n in expected)
    gateway.http.post("/v1/completions", json={"prompt": "Hi", "prediction": content(GUESS)})
    for prediction in ({"content": GUESS}, {"token_ids": ids}):
        messages = [{"role": "user", "content": [{"text": "Hi"}]}]
        *_, last = chat_stub(gateway).Chat(ChatRequest(messages=messages, prediction=prediction))
        assert counts(last.usage) == expected
    assert [submit.prediction_ids[:] for submit in llm.submits] == [ids] * 8


def test_tokens_after_a_stop_string_are_not_counted(gateway):
    usage = gateway.chat([user("Hi")], prediction=content(ANSWER), stop="2").usage
    assert counts(usage.completion_tokens_details) == (usage.completion_tokens, 0)
    assert usage.completion_tokens < len(gateway.llm.submits[0].prediction_ids)


@pytest.mark.parametrize(
    ("prediction", "problem"),
    [
        ("text", "prediction: Input should be"),
        ({"content": "a"}, "prediction.type: Field required"),
        ({"type": "content"}, "either content or token_ids"),
        (content("a") | {"token_ids": [1]}, "either content or token_ids"),
        (content([{"type": "image_url"}]), "prediction.content[0].type"),
        ({"type": "content", "token_ids": [10**6]}, "prediction holds an id outside"),
    ],
)
def test_a_wrong_prediction_is_refused(gateway, prediction, problem):
    status, _, message = refusal(gateway, [user("Hi")], prediction=prediction)
    assert status == 400 and problem in message


def test_a_long_prediction_is_cut_and_each_choice_is_charged_for_it(gateway):
    text = ANSWER * 25_000
    gateway.chat([user("Hi")], prediction=content(text))
    sent = gateway.llm.submits[0].prediction_ids[:]
    assert sent == gateway.llm.tokenizer.encode([text])[:MAX_PREDICTION_TOKENS]
    assert len(sent) == MAX_PREDICTION_TOKENS
    status, _, message = refusal(gateway, [user("Hi")], prediction=content(text), n=32)
    assert status == 413 and "--request-memory-mib" in message


def test_the_text_of_the_pages_asked_for_follows_the_prompt(gateway):
    sent = text_layer_sent(gateway, about(numbered_pdf(5), pages="4,2"), n=2)
    assert sent == ["Page 4\n\nPage 2\n\n"] * 2
    assert "Page" not in gateway.llm.prompt


def test_the_lines_of_a_paragraph_are_joined(gateway):
    lines = [
        "Title",
        "A line that runs up to the",
        "margin, and has a hyphen-",
        "ated word.",
        "End",
    ]
    page = "BT /F 12 Tf 14 TL 50 700 Td " + " ".join(f"({line}) '" for line in lines) + " ET"
    (sent,) = text_layer_sent(gateway, about(pdf_of([(A4, page)])))
    assert sent.startswith("Title\nA line that runs up to the margin, and has a hyphenated word.")


def test_an_answer_does_not_wait_for_the_text(gateway, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr(Document, "text", lambda *_: answered.wait(60) and "")
    try:
        assert gateway.chat(about(numbered_pdf(1)), timeout=20).choices[0].message.content == ANSWER
    finally:
        answered.set()


def test_a_page_whose_text_takes_too_long_only_ends_the_prediction(gateway, monkeypatch):
    monkeypatch.setattr(files, "_TEXT_CPU_S", 0.2)
    sent = text_layer_sent(
        gateway, about(numbered_pdf(1)) + about(endless_pdf()) + about(numbered_pdf(2))
    )
    assert sent == ["Page 1\n\n"]
    gateway.llm.say(ANSWER)
    assert gateway.chat(about(endless_pdf())).choices[0].message.content == ANSWER


def test_no_text_is_read_where_it_has_no_use(gateway, scripted, monkeypatch):
    read = []
    monkeypatch.setattr("chiasm_gateway.generation.text_layers.Document", lambda *_: read.append(1))
    scripted.llm.say(ANSWER)
    pdf = about(numbered_pdf(1))
    scripted.chat(pdf)
    gateway.chat(pdf, prediction=content(GUESS))
    gateway.chat(pdf, max_tokens=1)
    body = {"messages": [user("Hi")], "prediction": content(GUESS)}
    reply = scripted.http.post("/v1/chat/completions", json=body)
    assert reply.headers["chiasm-ignored-fields"] == "prediction"
    assert not read


@pytest.mark.parametrize("given", [True, False], ids=["the client's", "a text layer"])
def test_a_resumed_answer_keeps_its_prediction_and_its_counts(tiny, given):
    with contextlib.ExitStack() as stack:
        llms = [stack.enter_context(ScriptedLlm(tiny, speculates=True)) for _ in "ab"]
        gateway = stack.enter_context(gateway_in_process(tiny, ",".join(x.address for x in llms)))
        eventually(lambda: "llms_up 2.0" in gateway.http.get("/metrics").text)
        for llm in llms:
            llm.say(ANSWER)
            llm.hold = 2
        fields = {"prediction": content(ANSWER)} if given else {}
        fields["stream_options"] = {"include_usage": True}
        chunks = stack.enter_context(ask(gateway, about(numbered_pdf(1)), stream=True, **fields))
        first, second = sorted(llms, key=lambda llm: not llm.submits)
        if given:
            second.hold = None
            first.stop()
            *_, last = chunks
            accepted = len(first.tokenizer.encode([ANSWER]))
            assert counts(last.usage.completion_tokens_details) == (accepted, 0)
        else:
            eventually(lambda: first.predictions)
            first.stop()
            eventually(lambda: second.predictions == first.predictions)
