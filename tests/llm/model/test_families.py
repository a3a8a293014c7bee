"""Each family, served at several degrees, against transformers' modules."""

import contextlib

import openai
import pytest

from tests.support.families import (
    CHATML,
    FAMILIES,
    INTERNVL2,
    SWITCH,
    Oracle,
    check,
    check_conversation,
)
from tests.support.in_process import serving_in_process
from tests.support.pictures import picture, user


@pytest.fixture(scope="module")
def served(request, tmp_path_factory):
    family, folder = FAMILIES[request.param], tmp_path_factory.mktemp("family")
    oracle = Oracle(family, folder)
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(serving_in_process(folder, tp=tp)) for tp in family.degrees]
        yield oracle, servers


@pytest.mark.parametrize("served", FAMILIES, indirect=True)
def test_a_conversation(served):
    oracle, servers = served
    check_conversation(oracle, servers)
    if oracle.family.turns is CHATML:
        check(oracle, servers, [("user", ["Hello"])], implied=[("system", [INTERNVL2])])
    # No config of these names the token that ends a turn.
    end = oracle.encode("<|end|>" if "Phi3" in str(oracle.family.config) else "<|im_end|>")[-1]
    ended = servers[0].chat([user("Hi")], logit_bias={end: 100}, extra_body={"ignore_eos": False})
    assert (ended.choices[0].finish_reason, ended.usage.completion_tokens) == ("stop", 1)
    if oracle.model.vision is None:
        with pytest.raises(openai.BadRequestError, match="text only"):
            servers[0].chat([user(picture(0), "What is this?")])


@pytest.mark.parametrize("served", ["Phi-3"], indirect=True)
def test_longrope_is_the_same_across_its_switch_whatever_is_cached(served):
    def ask(length, tokens):
        overhead = len(served[0].embed([("user", ["#"])])) - 1
        replies = check(*served, [("user", ["#" * (length - overhead)])], tokens)
        assert replies[0].usage.prompt_tokens == length
        return replies[0].usage.prompt_tokens_details.cached_tokens

    ask(SWITCH - 30, 2)
    # In several chunks. No short block may be reused.
    assert ask(SWITCH + 2000, 2) == 0
    assert ask(SWITCH + 1, 2) >= 256
    # This answer crosses the switch.
    assert ask(SWITCH - 4, 10) >= 256
    ask(SWITCH, 3)
