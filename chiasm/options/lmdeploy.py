"""LMDeploy's options, from 0.5.3 to 0.18, in terms of ours."""

import argparse
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from chiasm.core.errors import FatalError
from chiasm.options.adapters import read_adapters
from chiasm.options.declaring import as_argument, flag

_REASONS = {
    "there is one engine, which tunes itself": """
        backend cache_block_seq_len block_size kernel_block_size cache_chunk_size num_cpu_blocks
        eviction_type prefill_interval max_prefill_token_num max_prefill_iters num_tokens_per_iter
        async async_ communicator distributed_executor_backend enable_mp_engine mp_engine_backend
        cudagraph_capture_batch_sizes piecewise_cudagraph_max_tokens enable_microbatch
        gemm_input_dtype cache_checkpoint_interval cache_prompt cache_prompt_boundary_skip
        cache_generation prefix_cache_state_budget prefix_cache_decode_state_interval
        vision_max_batch_size enable_transfer_obj_ref""",
    "that is read from the checkpoint": """
        model_format rope_scaling_factor use_logn_attn generation_config tool_call_parser cap""",
    "a checkpoint's code is never run": "trust_remote_code custom_module_map",
    "--kv-cache-dtype fp8 is the only quantized KV cache": "quant_policy",
    "HF_HUB_CACHE says where models are kept": "download_dir",
    "send a system message instead": "meta_instruction",
    "--max-batch-size and --max-queue-size limit the load": "max_concurrent_requests",
    "--allow-origins is the only CORS setting": "allow_credentials allow_methods allow_headers",
    "that is always so": "thread_safe enable_metrics enable_abort_handling",
    "prompts are never logged": "max_log_len",
    "ranks are tensor-parallel, and a gateway can serve several replicas": """
        dp dp_rank cp ep device_num attn_tp_size attn_cp_size attn_dp_size mlp_tp_size mlp_dp_size
        moe_tp_size outer_dp_size proxy_url role migration_backend kv_transfer_config
        moe_a2a_backend enable_eplb""",
    "Chiasm has no such feature": """
        qos_config_path disable_fastapi_docs disable_metrics allow_terminate_by_client empty_init
        logprobs_mode language_model_only enable_return_routed_experts
        dllm_block_length dllm_unmasking_strategy dllm_denoising_steps dllm_confidence_threshold""",
    "Chiasm runs no draft model, and speculates from --draft-sources": """
        speculative_config speculative_algorithm speculative_draft_model
        speculative_num_draft_tokens speculative_dflash_block_size""",
}
IGNORED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
# To ignore these would drop a guard.
REFUSED = {
    "allowed_media_domains": "A server's --no-image-urls refuses every URL",
}
_RENAMED = {
    "server_name": "host",
    "server_port": "port",
    "enable_prefix_caching": "prefix_caching",
    "device_type": "device",
    "dist_init_addr": "dist_addr",
}
_CONVERTED = (
    "adapters",
    "log_level",
    "cache_max_entry_count",
    "num_gpu_blocks",
    "devices",
    "ssl",
    "hf_overrides",
    "reasoning_parser",
)
_LEVELS = {"notset": "debug", "warn": "warning", "critical": "error", "fatal": "error"}
_NUMBERS = ("cache_max_entry_count", "num_gpu_blocks", "cache_block_seq_len", "block_size")
_SWITCHES = (
    "allow_credentials",
    "allow_terminate_by_client",
    "empty_init",
    "language_model_only",
    "ssl",
    "trust_remote_code",
)
_JOINED = ("api_keys", "allow_origins")
_LISTS = (
    *_JOINED,
    "adapters",
    "allow_headers",
    "allow_methods",
    "allowed_media_domains",
    "cudagraph_capture_batch_sizes",
)

NAMES = frozenset((*IGNORED, *REFUSED, *_RENAMED, *_CONVERTED, *_JOINED))


def translate(
    theirs: Mapping[str, Any], spell: Callable[[str], str], warn: Callable[[str], None]
) -> dict[str, Any]:
    """Options that mean the same in both, and unknown ones, come through as they are."""
    ours: dict[str, Any] = {}
    block_tokens = int(theirs.get("cache_block_seq_len") or theirs.get("block_size") or 64)
    if refused := [name for name in REFUSED if theirs.get(name)]:
        raise FatalError(" ".join(f"{spell(n)} is not supported. {REFUSED[n]}." for n in refused))
    for name, value in theirs.items():
        if value is None or name in REFUSED:
            continue
        if name in IGNORED:
            warn(f"{spell(name)} is ignored: {IGNORED[name]}.")
        elif name == "log_level":
            ours[name] = _LEVELS.get(str(value).lower(), value)
        elif name == "num_gpu_blocks" or (name == "cache_max_entry_count" and value >= 1):
            if blocks := int(value):  # from 1 up, TurboMind counts blocks too
                ours["kv_cache_tokens"] = blocks * block_tokens
        elif name == "adapters":
            if value:
                ours["lora_modules"] = _adapters(value, spell(name))
        elif name == "hf_overrides":
            ours[name] = value if isinstance(value, str) else json.dumps(value)
        elif name == "reasoning_parser":  # its parsers for our models all read <think> tags
            ours[name] = value if value in ("none", "qwen3") else "deepseek_r1"
        elif name == "devices":
            ours["device"] = ",".join(f"cuda:{index}" for index in value)
        elif name == "ssl":
            ours |= {"tls_cert": _variable("SSL_CERTFILE"), "tls_key": _variable("SSL_KEYFILE")}
        else:
            ours[_RENAMED.get(name, name)] = ",".join(value) if name in _JOINED else value
    return ours


def serve_arguments(arguments: Sequence[str], warn: Callable[[str], None]) -> list[str]:
    """What follows `lmdeploy serve api_server`, as arguments of `chiasm serve`."""
    parser = argparse.ArgumentParser(
        "chiasm serve api_server",
        usage="%(prog)s MODEL [OPTIONS]",
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    for name in NAMES - {"devices"}:
        if name in _SWITCHES or name.startswith(("enable_", "disable_")):
            parser.add_argument(flag(name), action="store_true")
        elif name in _LISTS:
            parser.add_argument(flag(name), nargs="*")
        else:
            parser.add_argument(flag(name), type=_finite if name in _NUMBERS else str)
    # LMDeploy takes --session_len for --session-len.
    dashed = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), a) for a in arguments]
    theirs, rest = parser.parse_known_args(dashed)
    ours = translate(vars(theirs), flag, warn)
    if "host" not in ours and not any(re.match("--(host|help)", argument) for argument in rest):
        warn(
            "Listening on 127.0.0.1 only. To listen on every interface, as LMDeploy does, add "
            "--server-name 0.0.0.0."
        )
    return [*rest, *(as_argument(name, value) for name, value in ours.items())]


def _adapters(value: Any, spelled: str) -> str:
    if isinstance(value, list) and len(value) == 1 and "=" not in value[0]:
        value = {"default": value[0]}
    elif isinstance(value, Mapping):  # whose values may be Paths
        value = [{"name": name, "path": str(path)} for name, path in value.items()]
    try:
        return json.dumps(read_adapters(value))
    except ValueError as error:
        raise FatalError(f"{spelled} {error}.") from None


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise argparse.ArgumentTypeError("must be a finite number")
    return value


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise FatalError(f"--ssl needs a file's path in the environment variable {name}.")
    return value
