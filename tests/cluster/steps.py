"""The life of one release. Each step builds on the last, and returns what it has shown."""

import collections
import json
import time

import openai
import transformers

from benchmarks import qwen
from tests.cluster.node import NODE_NAME, TIMEOUT_S
from tests.cluster.release import COMPONENTS
from tests.support.pictures import user
from tests.support.reference import LOGPROB_TOLERANCE, Reference
from tests.support.servers import eventually

# The second differs from the first in its weights alone, and the third in its config too.
FIRST, SECOND, THIRD = "team/tiny/v1", "team/tiny/v2", "team/other/v1"
_SHAPES = {FIRST: "tiny-qwen2-vl", SECOND: "tiny-qwen2-vl", THIRD: "tiny-qwen2.5-vl"}
# Longer than an old pod that nobody needs takes to stop.
_ENCODER_DELAY_S = 60


class Models:
    """The hub's checkpoints. Qwen2's take a picture of four tokens, which emulation can afford."""

    def __init__(self, folder):
        self.folder, self._references = folder, {}
        transformers.logging.disable_progress_bar()
        for seed, (name, shape) in enumerate(_SHAPES.items()):
            qwen.write(shape, folder / name, seed)
            model = transformers.AutoModelForImageTextToText.from_pretrained(folder / name)
            model.save_pretrained(folder / name, max_shard_size="4MB")
            (folder / name / "model.safetensors").unlink(missing_ok=True)
            self._references[name] = Reference(folder / name)

    def author(self, question, reply):
        """The one checkpoint for which transformers gives this reply."""
        errors = {}
        for name, reference in self._references.items():
            theirs, ours, _ = reference.compare(question, reply)
            errors[name] = (theirs - ours).abs().max().item()
        authors = [name for name, error in errors.items() if error < LOGPROB_TOLERANCE]
        assert len(authors) == 1, errors
        return authors[0]

    def tally(self, answers):
        return dict(collections.Counter(self.author(*answer) for answer in answers))


def _settings(checkpoint):
    model, _, revision = checkpoint.rpartition("/")
    return f"model={model}", f"revision={revision}"


def install(release, models):
    release.install(*_settings(FIRST))
    release.wait_until(lambda: _answers(release), "that the Service answers")
    assert models.author(*release.ask()) == FIRST
    return "Installed. A picture through the Service has transformers' answer."


def _answers(release):
    try:
        return release.ask()
    except (openai.APIConnectionError, openai.InternalServerError):
        return None


def helm_test(release, _):
    log = release.helm("test", "--logs")
    assert "'image_tokens': 4" in log, log
    release.kubectl("delete", "pod", *release.pods("test"))
    return "helm test passed."


def look_inside(release, models):
    def run(component, script):
        return release.kubectl("exec", *release.pods(component), "--", "sh", "-c", script).split()

    for component in COMPONENTS:
        user_id, options = run(component, "id -u; findmnt --noheadings --output OPTIONS /")
        assert (user_id, options.partition(",")[0]) == ("10001", "ro"), (user_id, options)
    index = json.loads((models.folder / FIRST / "model.safetensors.index.json").read_text())
    shards = set(index["weight_map"].values())
    tower = {shard for tensor, shard in index["weight_map"].items() if "visual" in tensor}
    listing = "find /cache -name '*.safetensors' -printf '%f\\n'"
    assert [set(run(component, listing)) for component in COMPONENTS] == [set(), shards, tower]
    assert tower < shards
    return (
        "Every pod runs as 10001 on a read-only root. "
        f"The encoder downloaded {len(tower)} of {len(shards)} shards, and the gateway none."
    )


def upgrade(release, models):
    old = release.pods()
    with release.under_load() as answers:
        release.upgrade("logs.format=json")
        release.wait_until_replaced(old)
    tally = models.tally(answers)
    assert tally.keys() == {FIRST}
    return f"Replaced every pod under load, with no failed request: {tally}"


def change_the_revision(release, models):
    """Gateways cannot tell the two apart, so only the old LLM pod's hook bridges a late encoder."""
    old, (llm,) = release.pods(), release.pods("llm")

    def llm_is_replaced():
        return llm not in (pods := release.pods()) or "deletionTimestamp" in pods[llm]["metadata"]

    with release.under_load() as answers:
        release.upgrade(*_settings(SECOND), "encoder.nodeSelector.room=made")
        release.wait_until(llm_is_replaced, "that the new LLM pod is available")
        time.sleep(_ENCODER_DELAY_S)
        release.kubectl("label", "node", NODE_NAME, "room=made")
        release.wait_until_replaced(old)
    tally = models.tally(answers)
    assert tally.keys() <= {FIRST, SECOND}
    assert models.author(*release.ask()) == SECOND
    return f"Changed the revision under load, with a late encoder and no failed request: {tally}"


def change_the_model(release, models):
    old = release.pods()
    with release.under_load() as answers:
        release.upgrade(*_settings(THIRD))
        release.wait_until_replaced(old)
    tally = models.tally(answers)
    assert tally.keys() <= {SECOND, THIRD}
    assert models.author(*release.ask()) == THIRD
    return f"Changed the model under load, with no failed request: {tally}"


def delete_the_encoder(release, models):
    old, before = release.pods("encoder"), release.pods()
    release.kubectl("cordon", NODE_NAME)
    release.kubectl("delete", "pod", *old)
    try:
        release.ask()
    except openai.InternalServerError as error:
        assert error.code == "backend_unavailable" and "encoder" in error.message, error
    else:
        raise AssertionError("A picture was answered without an encoder.")
    assert models.author([user("Hi")], release.chat([user("Hi")], max_tokens=2)) == THIRD
    release.kubectl("uncordon", NODE_NAME)
    release.wait_until_replaced(old)
    release.wait_until(lambda: _answers(release), "that pictures are answered again")
    assert models.author(*release.ask()) == THIRD
    assert before.keys() - release.pods().keys() == old.keys()
    return "Without its encoder, text was answered and a picture's error named it. It came back."


def uninstall(release, _):
    release.helm("uninstall", "--wait")
    eventually(lambda: time.sleep(1) or not release.pods(), TIMEOUT_S, "that the pods have gone")
    return "Uninstalled."


def span_two_hosts(release, models):
    """The hosts find each other by their StatefulSet's names, and join under mutual TLS."""
    release.install(*_settings(FIRST), "llm.tp=2", "llm.nodes=2")
    release.wait_until(lambda: _answers(release), "that the Service answers")
    assert models.author(*release.ask()) == FIRST
    release.kubectl("delete", "pod", "vlm-chiasm-llm-1")
    assert not _answers(release)
    eventually(lambda: time.sleep(2) or _answers(release), TIMEOUT_S, "that the hosts join again")
    assert models.author(*release.ask()) == FIRST
    return "A replica of two pods answered, and did so again after one of them was deleted."


ALL = (
    install,
    helm_test,
    look_inside,
    upgrade,
    change_the_revision,
    change_the_model,
    delete_the_encoder,
    uninstall,
    span_two_hosts,
    uninstall,
)
