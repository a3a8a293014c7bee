"""Judges a 16-bit server by how far transformers itself strays from float32 in that dtype."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.pictures import file_of, picture, user, words
from tests.support.reference import Reference
from tests.support.repacking import QUANTISED

CONVERSATIONS = [
    [user(words(0, 300))],
    [user(picture(1, 1600, 900), words(1, 20))],
    [user(file_of(picture(4, 900, 700), "JPEG"), words(3, 9))],
    [user(picture(2), "and", picture(3, 150, 300), words(2, 5))],
    *([user(words(n, 3 * n))] for n in range(3, 15)),
]


def ask_all(server, **options):
    with ThreadPoolExecutor(len(CONVERSATIONS)) as pool:
        return list(pool.map(lambda messages: server.chat(messages, **options), CONVERSATIONS))


def assert_error_within_twice_transformers(model, dtype, *rounds, fp8=False):
    """Each round is `ask_all`'s. With `fp8`, transformers rounds activations as FP8 layers do."""
    exact, rounded = (Reference(model, d, "cuda") for d in (torch.float32, dtype))
    for name, module in rounded.model.named_modules():
        if fp8 and QUANTISED.fullmatch(f"{name}.weight"):
            module.register_forward_pre_hook(lambda _, inputs: _through_fp8(inputs[0]))
    ours, theirs = [], []
    for replies in rounds:
        for messages, reply in zip(CONVERSATIONS, replies, strict=True):
            served, truth, _ = exact.compare(messages, reply)
            ours.append(served - truth)
            theirs.append(rounded.compare(messages, reply)[1] - truth)
    ours, theirs = torch.cat(ours).abs(), torch.cat(theirs).abs()
    print(f"mean and worst error {ours.mean():.4f} {ours.max():.4f}", end="; ")
    print(f"transformers' {theirs.mean():.4f} {theirs.max():.4f}")
    assert ours.mean() <= 2 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()


def _through_fp8(x):
    groups = x.float().unflatten(-1, (-1, 128))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(x.dtype)
