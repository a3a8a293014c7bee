import pytest

from chiasm.core.errors import FatalError
from chiasm.models.families.decoders import describe_decoder
from chiasm.planning.placement import place, place_encoders
from chiasm.planning.sharding import split_decoder


def decoder(heads, kv_heads):
    sizes = dict(hidden_size=64 * heads, intermediate_size=1500, vocab_size=92553)
    config = dict(num_attention_heads=heads, num_key_value_heads=kv_heads, num_hidden_layers=1)
    return describe_decoder({"model_type": "llama", **sizes, **config})


@pytest.mark.parametrize("heads, kv_heads", [(9, 3), (14, 2), (28, 4), (32, 32), (6, 1)])
def test_every_degree_covers_each_weight_once(heads, kv_heads):
    spec, group = decoder(heads, kv_heads), heads // kv_heads
    for ranks in range(1, heads + 1):
        shards = split_decoder(spec, ranks)
        for part, total in [("heads", heads), ("mlp", spec.mlp), ("vocab", spec.vocab)]:
            assert all(getattr(shard, part) for shard in shards)
            assert [n for shard in shards for n in getattr(shard, part)] == list(range(total))
        for shard in shards:
            local_group = len(shard.heads) // len(shard.kv_heads)
            paired = [shard.kv_heads[n // local_group] for n in range(len(shard.heads))]
            assert paired == [head // group for head in shard.heads]


def test_more_ranks_than_heads():
    with pytest.raises(FatalError, match="--tp 10 is more than the model's 9"):
        split_decoder(decoder(9, 3), 10)


def test_ranks_and_encoders_get_devices():
    assert place("auto", 2, gpus=0) == ["cpu", "cpu"]
    assert place("auto", 2, gpus=4) == ["cuda:0", "cuda:1"]
    assert place("cuda:2", 2, gpus=4) == ["cuda:2", "cuda:3"]
    assert place("cuda:3,cuda:1", 2, gpus=4) == ["cuda:3", "cuda:1"]
    assert place_encoders(None, 3, ["cuda:0", "cuda:1"], gpus=4) == ["cuda:2", "cuda:3", "cuda:2"]
    assert place_encoders(None, 1, ["cuda:1", "cuda:0"], gpus=2) == ["cuda:1"]
    assert place_encoders("cpu", 2, ["cuda:0"], gpus=2) == ["cpu", "cpu"]


@pytest.mark.parametrize(
    "choice, message",
    [("tpu", "is not auto"), ("cuda", "sees 1 GPU"), ("cuda:0,cuda:0,cuda:0", "lists 3 devices")],
)
def test_impossible_devices(choice, message):
    with pytest.raises(FatalError, match=message):
        place(choice, 2, gpus=1)
