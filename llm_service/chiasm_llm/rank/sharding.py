from chiasm.sharding import Shard, split_decoder

__all__ = ["Shard", "split_decoder"]
