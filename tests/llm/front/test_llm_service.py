"""`LlmService`, as a client in any language would use it."""

import json
from collections import defaultdict

import grpc
import numpy as np
import pytest

from chiasm.v1 import common_pb2, encoder_pb2, llm_pb2
from chiasm.v1.llm_pb2 import GenerateRequest, Image, Span, Submit
from tests.support.pictures import file_of, picture

FILE = file_of(picture(200))
FLOAT16 = common_pb2.DATA_TYPE_FLOAT16
END = 2043
ROW = np.ones(256, np.float16).tobytes()


@pytest.fixture(autouse=True)
def ends_idle(server):
    yield
    server.wait_until_idle()


def exchange(server, *messages):
    updates = defaultdict(list)
    for response in server.llm.Generate(iter(messages), timeout=120):
        for update in response.updates:
            updates[update.request_id].append(update)
    return updates


def submit(request_id, **fields):
    fields = {"prompt_ids": [5, 6, 7], "max_tokens": 6} | fields
    return GenerateRequest(request_id=request_id, submit=Submit(**fields))


def ids(updates):
    return [update.token_id for update in updates if update.HasField("token_id")]


def test_a_file_in_parts_and_its_features_give_one_answer(server):
    (encoded,) = server.encoder.Encode(encoder_pb2.EncodeRequest(image=FILE))
    prompt = {"prompt_ids": [9] * 260, "spans": [Span(position=2, length=256)]}
    updates = exchange(
        server,
        submit(1, images=[Image(data=FILE[:10], size=len(FILE))], **prompt),
        submit(2, images=[Image(data=encoded.features.data, features=FLOAT16)], **prompt),
        GenerateRequest(request_id=1, payload={"data": FILE[10:500]}),
        GenerateRequest(request_id=1, payload={"data": FILE[500:]}),
        submit(3, prompt_ids=[9] * 260),
    )
    assert len(ids(updates[1])) == 6
    assert ids(updates[1]) == ids(updates[2]) != ids(updates[3])


def test_choices_share_their_files_and_their_prefill(server):
    file, calls = file_of(picture(201)), server.encoder_info().calls
    prompt = {"prompt_ids": [9] * 260, "spans": [Span(position=2, length=256)]}
    updates = exchange(
        server,
        GenerateRequest(request_id=9, share={"images": [Image(data=file[:10], size=len(file))]}),
        *(submit(n, shared_images=9, **prompt) for n in (1, 2, 3)),
        GenerateRequest(request_id=1, cancel={}),
        GenerateRequest(request_id=9, payload={"data": file[10:]}),
        submit(4, shared_images=9, **prompt),
        GenerateRequest(request_id=9, cancel={}),
        submit(5, shared_images=9, **prompt),
        submit(6, images=[Image(data=file)], **prompt),
    )
    assert set(updates) == {1, 2, 3, 4, 5, 6} and len(ids(updates[6])) == 6
    assert ids(updates[2]) == ids(updates[3]) == ids(updates[4]) == ids(updates[6])
    assert [updates[n][0].prefill.cached_tokens for n in (2, 3, 4, 6)] == [0, 259, 259, 259]
    assert "must name a Share" in updates[5][0].error.message
    assert server.encoder_info().calls == calls + 1


@pytest.mark.parametrize(
    "image, then, message",
    [
        (Image(data=b"no picture"), [], "Image 1"),
        (Image(size=1 << 40), [], "the limit is"),
        (Image(size=5), [GenerateRequest(request_id=9, payload={"data": FILE})], "brings more"),
        (Image(size=5), [GenerateRequest(request_id=9, cancel={})], "mid-payload"),
        (Image(size=5), [], "mid-payload"),
    ],
)
def test_a_bad_share_fails_each_submission_that_names_it(server, image, then, message):
    share = GenerateRequest(request_id=9, share={"images": [image]})
    updates = exchange(
        server, share, *(submit(n, shared_images=9) for n in (1, 2)), *then, submit(3)
    )
    assert all(message in updates[n][0].error.message for n in (1, 2))
    assert len(ids(updates[3])) == 6


def test_a_salt_separates_the_prefix_cache_and_the_feature_cache(server):
    prompt = {"prompt_ids": [9] * 260, "spans": [Span(position=2, length=256)]}
    images, seen = [Image(data=file_of(picture(202)))], []
    for salt in ["a", "b", "a"]:
        before = server.encoder_info().tiles_encoded
        (first, *_) = exchange(server, submit(1, images=images, cache_salt=salt, **prompt))[1]
        seen.append((first.prefill.cached_tokens, server.encoder_info().tiles_encoded - before))
    assert seen == [(0, 1), (0, 1), (259, 0)]


def test_another_tenant_and_an_urgent_request_pass_a_flood(server):
    def prompt(number, **fields):
        return submit(number, prompt_ids=[100 + number] * 1000, max_tokens=1, **fields)

    flood = [prompt(n, tenant="flood") for n in range(20)]
    late = prompt(20, tenant="other"), prompt(21, tenant="flood", priority=-1)
    order = list(exchange(server, *flood, *late))
    assert order.index(20) < order.index(15) > order.index(21)


def test_an_answer_resumes_with_the_same_tokens(server):
    sampling = {"temperature": 1, "seed": 3, "frequency_penalty": 0.5}
    whole = ids(exchange(server, submit(1, sampling=sampling, max_tokens=12))[1])
    rest = exchange(server, submit(1, sampling=sampling, max_tokens=12, output_ids=whole[:5]))[1]
    assert ids(rest) == whole[5:]
    assert rest[-1].finish_reason == llm_pb2.FINISH_REASON_LENGTH


def test_an_answer_resumes_inside_its_grammar(server):
    grammar = 'start: %json {"type": "array", "items": {"type": "boolean"}, "minItems": 3}'
    sampling = {"temperature": 1, "seed": 3, "grammar": grammar}
    fields = {"sampling": sampling, "max_tokens": 15, "stop_token_ids": [END]}
    whole = ids(exchange(server, submit(1, **fields))[1])
    assert ids(exchange(server, submit(1, output_ids=whole[:7], **fields))[1]) == whole[7:]
    (failure,) = exchange(server, submit(1, output_ids=[300, 301], **fields))[1]
    assert failure.error.code == common_pb2.ERROR_CODE_INVALID_REQUEST


def test_a_grammar_that_takes_long_to_compile_holds_up_nobody(server):
    schema = {"anyOf": [{"properties": {f"p{n}": {}}, "required": [f"p{n}"]} for n in range(3000)]}
    slow = {"sampling": {"grammar": f"start: %json {json.dumps(schema)}"}, "stop_token_ids": [END]}
    messages = [submit(1, max_tokens=1, **slow), submit(2, max_tokens=2)]
    responses = server.llm.Generate(iter(messages), timeout=120)
    assert [update.request_id for r in responses for update in r.updates] == [2, 2, 1]


def test_stop_tokens_and_cancellation(server):
    answer = ids(exchange(server, submit(1))[1])
    updates = exchange(
        server,
        submit(1, max_tokens=8000),
        submit(2, stop_token_ids=[answer[2]]),
        GenerateRequest(request_id=1, cancel={}),
        GenerateRequest(request_id=77, cancel={}),
    )
    assert set(updates) == {1, 2}
    assert updates[1][-1].finish_reason == llm_pb2.FINISH_REASON_CANCELLED
    assert ids(updates[2]) == answer[: answer.index(answer[2]) + 1]
    assert updates[2][-1].finish_reason == llm_pb2.FINISH_REASON_STOP


def with_rows(data, *spans):
    return {"images": [Image(data=data, features=FLOAT16)], "spans": spans}


BAD = {
    "ids end at 2047": {"prompt_ids": [1, 2048]},
    "prompt_ids is empty": {"prompt_ids": []},
    "logit_bias holds": {"sampling": {"logit_bias": {5000: 1}}},
    "temperature is nan": {"sampling": {"temperature": float("nan")}},
    "none of them empty": {"sampling": {"banned_sequences": [{"ids": []}]}},
    "banned_sequences holds": {"sampling": {"banned_sequences": [{"ids": [1, 5000]}]}},
    "needs stop_token_ids": {"sampling": {"grammar": 'start: "a"'}},
    "cannot be followed": {"sampling": {"grammar": "start: ("}, "stop_token_ids": [END]},
    "printable characters": {"tenant": "two\nlines"},
    "tenant_weight is nan": {"tenant_weight": float("nan")},
    "time, height and width": {"images": [Image(data=ROW, features=FLOAT16, grid=[1, 1])]},
    "already fills": {"output_ids": [1] * 6},
    "overlaps": with_rows(2 * ROW, Span(length=2), Span(position=1, length=1)),
    "past the prompt": with_rows(2 * ROW, Span(position=2, length=2)),
    "past the 1 rows": with_rows(ROW, Span(length=2)),
    "names image 1": with_rows(ROW, Span(image=1, length=1)),
    "not whole rows": with_rows(ROW[:-2], Span(length=1)),
    "NaN or infinity": with_rows(np.full(256, np.inf, np.float16).tobytes(), Span(length=1)),
    "closed mid-payload": {"images": [Image(data=FILE[:10], size=len(FILE))]},
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_submission_harms_no_other(server, message):
    expected = ids(exchange(server, submit(1))[1])
    updates = exchange(server, submit(1), submit(2, **BAD[message]), submit(3))
    (failure,) = updates[2]
    assert failure.error.code == common_pb2.ERROR_CODE_INVALID_REQUEST
    assert message in failure.error.message
    assert ids(updates[1]) == ids(updates[3]) == expected


def test_a_deadline_ends_a_request_with_timeout(server):
    last = exchange(server, submit(1, max_tokens=8000, timeout_s=0.2))[1][-1]
    assert last.error.code == common_pb2.ERROR_CODE_TIMEOUT


@pytest.mark.parametrize("second", [submit(1), GenerateRequest(request_id=2)], ids=["id", "action"])
def test_a_broken_protocol_fails_the_call(server, second):
    with pytest.raises(grpc.RpcError) as caught:
        exchange(server, submit(1, max_tokens=8000), second)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
