"""The hook that keeps an old model's pod serving. test_pods.py runs it in a real upgrade."""

import runpy
from types import SimpleNamespace

import pytest

from tests.support.kubernetes import CHART

BOTH = {"llm": {"old", "new"}, "mine.llm": {"old"}, "mine.gateway": {"caller"}}
# Only the weights have changed, so a new gateway has replaced the old one already.
NEW_GATEWAY = BOTH | {
    "mine.gateway": set(),
    "encoder": {"old-e", "new-e"},
    "mine.encoder": {"old-e"},
}


def seconds_held(dns_at, ready):
    """Runs the hook of an old LLM pod on a clock of its own. `dns_at` takes the time."""
    hook = runpy.run_path(str(CHART / "files/handover.py"))["main"]
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    hook.__globals__.update(
        time=clock,
        addresses=lambda name: dns_at(clock.now).get(name, set()),
        is_ready=lambda ip, _: ip in ready,
    )
    hook("mine", "llm", "gateway", "1", "encoder")
    return clock.now - 1


@pytest.mark.parametrize(
    ("dns", "ready"),
    [
        (BOTH | {"mine.llm": {"old", "new"}}, {"old", "new"}),
        (BOTH, {"old"}),
        (BOTH | {"mine.gateway": set()}, {"old", "new"}),
        ({}, {"old"}),
        (NEW_GATEWAY, {"old", "new", "old-e", "new-e"}),
        (NEW_GATEWAY | {"encoder": {"new-e"}, "mine.encoder": set()}, {"old", "new"}),
    ],
    ids=[
        "same model",
        "the new pod may need the GPUs",
        "no callers",
        "uninstall",
        "the new encoder is ready",
        "the old encoder has gone",
    ],
)
def test_a_pod_that_nobody_needs_stops_at_once(dns, ready):
    assert seconds_held(lambda _: dns, ready) == 0


def test_it_serves_until_its_callers_have_gone_despite_a_failed_look_up():
    def dns_at(now):
        return {} if 20 < now < 25 else BOTH if now <= 100 else BOTH | {"mine.gateway": set()}

    assert 105 <= seconds_held(dns_at, {"old", "new"}) <= 115


def test_it_serves_new_gateways_until_the_new_model_has_an_encoder():
    def dns_at(now):
        return NEW_GATEWAY | ({"encoder": {"old-e"}} if now <= 100 else {})

    assert 105 <= seconds_held(dns_at, {"old", "new", "old-e", "new-e"}) <= 115
