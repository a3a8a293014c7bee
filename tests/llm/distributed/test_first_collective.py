"""The check of the first all-reduce, against groups that get it wrong."""

from types import SimpleNamespace

import pytest
import torch

from chiasm.core.errors import FatalError
from chiasm.options import CommonOptions, ComputeOptions, LlmOptions, NodeOptions
from chiasm_llm.messages import RankConfig
from chiasm_llm.rank.distributed import rendezvous

CONFIG = RankConfig("", "", CommonOptions(), ComputeOptions(), LlmOptions(tp=2), NodeOptions())


def join(monkeypatch, all_reduce):
    group = SimpleNamespace(rank=0, size=2, sum=all_reduce, least=int)
    monkeypatch.setattr(rendezvous, "Group", lambda *_, **__: group)
    link = SimpleNamespace(send=print)
    return rendezvous.join_group(CONFIG, ["cpu", "cpu"], torch.device("cpu"), link) is group


def broken_link(_):
    raise torch.distributed.DistBackendError("unhandled system error")


def test_a_right_sum_passes(monkeypatch):
    assert join(monkeypatch, lambda own: own + 2 * own)


@pytest.mark.parametrize(
    "all_reduce, cause",
    [
        (lambda own: own, "a wrong sum"),
        (lambda own: own + 2 * own.roll(1024), "a wrong sum"),
        (lambda own: torch.cat([3 * own[:-1], own[-1:]]), "a wrong sum"),
        (broken_link, "unhandled system error"),
    ],
    ids=["nothing arrives", "a buffer is shifted", "the end is lost", "NCCL fails"],
)
def test_a_wrong_one_names_the_remedy(monkeypatch, all_reduce, cause):
    with pytest.raises(FatalError, match=f"{cause}.*NCCL_P2P_DISABLE=1"):
        join(monkeypatch, all_reduce)
