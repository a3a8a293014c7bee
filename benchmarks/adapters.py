"""Measure what LoRA adapters cost: write random ones, and run the chat workload across them.

    python -m benchmarks.adapters write MODEL FOLDER     # prints the value for --lora-modules
    python -m benchmarks.adapters chat http://127.0.0.1:23333

`chat` sends its requests to each of the server's adapters in turn. Compare it with `load.py --only
chat` on a server that has none.
"""

import argparse
import asyncio
import itertools
import json
from pathlib import Path

import aiohttp
import torch
from safetensors.torch import save_file

from benchmarks import load
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.shapes import layer_roles


def write_adapter(model: Path, folder: Path, *, rank: int, seed: int) -> dict[str, torch.Tensor]:
    """One for each matrix of the decoder's layers, but for experts. Its alpha equals its rank."""
    spec, generator = describe(Checkpoint.open(str(model))).decoder, torch.Generator()
    generator.manual_seed(seed)
    tensors = {}
    for layer in range(spec.layers):
        for role, shape in layer_roles(spec, layer).items():
            if len(shape) == 2 and not role.startswith("expert_"):
                module = "base_model.model." + spec.tensors[role].format(layer).removesuffix(
                    "weight"
                )
                a = torch.rand(rank, shape[1], generator=generator).sub_(0.5) * shape[1] ** -0.5
                b = torch.rand(shape[0], rank, generator=generator).sub_(0.5) * rank**-0.5
                tensors[module + "lora_A.weight"] = a.bfloat16()
                tensors[module + "lora_B.weight"] = b.bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = dict(peft_type="LORA", r=rank, lora_alpha=rank, base_model_name_or_path=str(model))
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return tensors


class Rotating(load.Server):
    """Gives each request to the next of several models."""

    def __init__(self, http: aiohttp.ClientSession, url: str, models: list[str]) -> None:
        super().__init__(http, url, models[0])
        self.models = itertools.cycle(models)

    def request(self, content: list[dict], tokens: int) -> tuple[bytes, int]:
        self.model = next(self.models)
        return super().request(content, tokens)


async def chat(url: str) -> dict:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=180),
    ) as http:
        async with http.get(url + "/v1/models") as response:
            listed = (await response.json())["data"]
        if not (names := [model["id"] for model in listed if model.get("parent")]):
            raise SystemExit(f"{url} serves no adapter.")
        return {"adapters": len(names)} | await load.chat(
            Rotating(http, url, names), load.Inputs(None)
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    write = commands.add_parser("write")
    write.add_argument("model", type=Path)
    write.add_argument("folder", type=Path)
    write.add_argument("--count", type=int, default=8)
    write.add_argument("--rank", type=int, default=16)
    commands.add_parser("chat").add_argument("url")
    args = parser.parse_args()
    if args.command == "chat":
        print("chat", json.dumps(asyncio.run(chat(args.url))))
        return
    folders = [args.folder / f"lora-{n}" for n in range(args.count)]
    for seed, folder in enumerate(folders):
        write_adapter(args.model, folder, rank=args.rank, seed=seed)
    print(",".join(f"{folder.name}={folder}" for folder in folders))


if __name__ == "__main__":
    main()
