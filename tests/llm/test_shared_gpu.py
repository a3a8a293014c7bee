"""Answers wait for a tower that shares their GPU. Here a CPU stands in for it."""

import time

import pytest

from chiasm.runtime import gpu_claim
from chiasm.runtime.gpu_claim import GpuClaim, claims_environment
from chiasm_llm.rank.engine import Engine
from tests.support.in_process import services_in_process
from tests.support.pictures import picture, user, words
from tests.support.servers import eventually
from tests.support.submissions import Prompt, exchange


@pytest.fixture
def claim_on(tmp_path, monkeypatch):
    def claim_on(*devices):
        for name, value in claims_environment(tmp_path, devices).items():
            monkeypatch.setenv(name, value)
        return GpuClaim()

    return claim_on


def test_a_claim_reaches_only_its_gpu_and_lapses(claim_on, monkeypatch):
    monkeypatch.setattr(gpu_claim, "_LEASE_S", 60)
    encoder = claim_on("cuda:1")
    encoder.set(True)
    llms = claim_on("cuda:0", "cuda:1"), claim_on("cuda:0"), claim_on("cpu")
    assert [llm.is_set() for llm in llms] == [True, False, False]
    later = time.monotonic() + 61
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: later)
        assert not llms[0].is_set()
    encoder.set(False)
    assert not llms[0].is_set()


@pytest.mark.parametrize("overlap", [True, False])
def test_the_tower_claims_while_it_works_and_answers_go_on_under_an_endless_claim(
    tiny, reference, claim_on, monkeypatch, overlap
):
    monkeypatch.setattr(gpu_claim, "_LEASE_S", 600)
    claim, claims, waits = claim_on("cuda:0"), [], []
    set_claim, wait = GpuClaim.set, Engine._yield_to_tower
    monkeypatch.setattr(GpuClaim, "set", lambda *a: (claims.append(a[1]), set_claim(*a)))
    monkeypatch.setattr(Engine, "_yield_to_tower", lambda self: waits.append(wait(self)))
    with services_in_process(tiny, overlap=overlap) as server:
        claims.clear()
        photo = Prompt(reference, [user(picture(1), words(1, 20))])
        photo.check(*exchange(server, photo.submit(4)))
        eventually(lambda: not claim.is_set())
        assert True in claims

        set_claim(claim, True)
        waits.clear()
        texts = [Prompt(reference, [user(words(seed, 9))]) for seed in (2, 3)]
        answers = exchange(server, texts[0].submit(5), texts[1].submit(12))
        for text, answer in zip(texts, answers, strict=True):
            text.check(answer)
        assert len(waits) >= 10
