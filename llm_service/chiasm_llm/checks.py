"""The checks that `chiasm doctor` runs, each in a process of its own. Not a public command."""

import os
import time

import torch
import typer

from chiasm.core.errors import FatalError
from chiasm.device.adapters import AdapterWeights
from chiasm.device.hardware import choose_dtype, free_bytes, open_device
from chiasm.models import describe
from chiasm.models.adapters import open_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.mtp import with_mtp
from chiasm.options import ComputeOptions, EncoderOptions, LlmOptions
from chiasm.options.adapters import read_adapters
from chiasm.options.command import command
from chiasm.planning.encoder_memory import PROCESS_BYTES, encoder_bytes
from chiasm.planning.memory import plan_memory
from chiasm.planning.placement import place, place_encoders
from chiasm.runtime.process import exiting
from chiasm_kernels import BLOCK_TOKENS, Kernels, Probes
from chiasm_kernels.selection import OPERATIONS, check_kernel
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.memory import beyond_utilization, cache_blocks, longest_request

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def devices() -> None:
    print(f"cpu: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    if not torch.cuda.is_available():
        print(f"no usable GPU; torch is built for CUDA {torch.version.cuda}")
        return
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    print(f"CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}")
    for index in range(count := torch.cuda.device_count()):
        gpu, (free, total) = (
            torch.cuda.get_device_properties(index),
            torch.cuda.mem_get_info(index),
        )
        others = (other for other in range(count) if other != index)
        peers = [other for other in others if torch.cuda.can_device_access_peer(index, other)]
        print(
            f"cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {free / 2**30:.1f} of "
            f"{total / 2**30:.1f} GiB free, direct access to {peers or 'no other GPU'}"
        )


@app.command()
@command
def kernels(name: str, compute: ComputeOptions) -> None:
    device = open_device(name)
    if device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        print("A CPU serves without them, so these run in Triton's interpreter.")
    dtype = torch.float32 if device.type == "cpu" else choose_dtype(compute.dtype, device)
    failed = 0
    for kernel in OPERATIONS:
        if Kernels(Probes(device, dtype)).fp8_products or kernel != "w8a8_linear":
            problem = check_kernel(kernel, Probes(device, dtype))
            if problem and problem.startswith("InterpreterError"):  # Triton 3.6 with NumPy 2.4
                problem = f"not checked, because Triton's interpreter failed ({problem})"
            print(f"{kernel}: {problem or 'equals its reference op'}")
            failed += bool(problem)
    if failed and device.type == "cuda":
        raise FatalError(f"Serving would replace {failed} kernels by their slower reference ops.")


@app.command()
def all_reduce(rank: int, names: str, rendezvous: str) -> None:
    with exiting():  # tearing down a process group can hang
        every = names.split(",")
        device = open_device(every[rank], processes=len(every))
        group = Group(rank, every, rendezvous)
        for _ in range(2):  # the first connects
            ones, start = torch.full((1 << 20,), rank + 1.0, device=device), time.monotonic()
            right = bool((group.sum(ones) == sum(range(len(every) + 1))).all())
            if not right:
                raise FatalError("The sum is wrong. Try NCCL_P2P_DISABLE=1.")
        elapsed_ms = 1e3 * (time.monotonic() - start)
        backend = "NCCL" if device.type == "cuda" else "gloo"
        print(f"{backend} over {names}: the sum of 4 MiB is right, in {elapsed_ms:.1f} ms")
        group.least(0)


@app.command()
@command
def fit(
    model: str,
    compute: ComputeOptions,
    llm: LlmOptions,
    encoder: EncoderOptions,
    lora_modules: str = "",
) -> None:
    spec, gpus = describe(Checkpoint.open(model)), torch.cuda.device_count()
    if llm.drafts_from("mtp"):
        spec = with_mtp(spec)
    ranks = place(compute.device, llm.tp, gpus)
    (tower,) = place_encoders(encoder.encoder_device, 1, ranks, gpus)
    dtype = choose_dtype(compute.dtype, torch.device(ranks[0]))
    adapters = open_adapters(read_adapters(lora_modules))
    weights, itemsize = AdapterWeights(adapters, spec, torch.device("cpu"), dtype), dtype.itemsize
    if adapters:
        print(f"These adapters match the model: {', '.join(adapters.names)}.")
    plan = plan_memory(
        spec,
        [free_bytes(torch.device(name)) // ranks.count(name) for name in ranks],
        encoders_beside=[ranks.index(tower)] if tower in ranks else [],
        itemsize=itemsize,
        fp8=llm.quantization is not None,
        fp8_cache=llm.fp8_cache,
        even=compute.batch_invariant,
        adapter_bytes=weights.size_bytes(tower=False),
        cache_share=llm.cache_max_entry_count,
    )
    print(*plan.lines(), sep="\n")
    if spec.vision and tower not in ranks:
        needed, free = encoder_bytes(spec, itemsize), free_bytes(torch.device(tower))
        print(f"encoder on {tower}: {needed / 2**30:.1f} GiB of {free / 2**30:.1f} free")
        if needed > free:
            raise FatalError("The encoder does not fit. Choose another --encoder-device.")
    if any(gpu.spare_bytes <= 0 for gpu in plan.gpus):
        raise FatalError("The model does not fit. Raise --tp, or use a quantised checkpoint.")
    state_blocks = max(gpu.cache.state_blocks for gpu in plan.gpus)

    def unshared_bytes(name: str) -> int:
        free, total = (0, 0) if name == "cpu" else torch.cuda.mem_get_info(name)
        return beyond_utilization(llm, total, max(0, total - free - PROCESS_BYTES)) // ranks.count(
            name
        )

    blocks = min(
        cache_blocks(llm, gpu.spare_bytes, gpu.cache, state_blocks, name, unshared_bytes(name))
        for gpu, name in zip(plan.gpus, ranks, strict=True)
    )
    limit, reason = longest_request(llm, blocks - state_blocks, spec.decoder.max_positions)
    print(f"It fits, with about {blocks * BLOCK_TOKENS} tokens of KV cache.")
    print(f"A request may have {limit} tokens. {reason}")


if __name__ == "__main__":
    app()
