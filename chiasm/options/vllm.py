"""The options of `vllm serve` in terms of ours. Each is mapped, ignored or refused.

A flag that is in none of these tables is an error, since ignoring it might change answers.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from chiasm.options.adapters import read_adapters
from chiasm.options.llm import LlmOptions
from chiasm.planning.cache import MAX_DRAFT_TOKENS

Options = dict[str, Any]

_REASONS = {
    "there is one engine, which tunes itself": """
        additional_config all2all_backend async_scheduling attention_backend attention_config
        block_size compilation_config cuda_graph_sizes cudagraph_capture_sizes
        data_parallel_backend disable_async_output_proc disable_cascade_attn
        disable_chunked_mm_input disable_custom_all_reduce disable_frontend_multiprocessing
        disable_hybrid_kv_cache_manager distributed_executor_backend enable_chunked_prefill
        enable_dbo enable_flashinfer_autotune gdn_prefill_backend kernel_config linear_backend
        long_prefill_token_threshold mamba_block_size mamba_cache_dtype mamba_cache_mode
        mamba_ssm_cache_dtype max_cudagraph_capture_size max_long_partial_prefills
        max_num_batched_tokens max_num_partial_prefills max_parallel_loading_workers
        max_seq_len_to_capture model_impl moe_backend num_scheduler_steps optimization_level
        performance_mode preemption_mode prefix_caching_hash_algo safetensors_load_strategy
        scheduler_delay_factor stream_interval use_tqdm_on_load use_v2_block_manager""",
    "the encoder is a service of its own: see --encoders and --feature-cache-mib": """
        disable_mm_preprocessor_cache mm_encoder_attn_backend mm_encoder_tp_mode
        mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb
        skip_mm_profiling""",
    "that is read from the checkpoint": """
        chat_template_content_format config_format tokenizer_mode tool_call_parser""",
    "a checkpoint's code is never run": "code_revision trust_remote_code",
    "that is always so": """
        enable_auto_tool_choice enable_prompt_tokens_details enable_request_id_headers
        exclude_tools_when_tool_choice_none interleave_mm_strings""",
    "requests are always ordered by their priority field": "scheduling_policy",
    "a request's own seed makes it repeatable": "seed",
    "a request may ask for up to 20": "max_logprobs",
    "llguidance enforces every format": "guided_decoding_backend structured_outputs_config",
    "--reasoning-parser alone turns that on": "enable_reasoning",
    "--kv-cache-dtype fp8 needs no calibration": "calculate_kv_scales",
    "--kv-cache-tokens sets an exact size": "kv_cache_memory_bytes",
    "weights and the KV cache stay on their device": """
        cpu_offload_gb kv_offloading_backend kv_offloading_size swap_space""",
    "experts and attention are split by --tp alone": """
        decode_context_parallel_size enable_eplb enable_expert_parallel eplb_config
        prefill_context_parallel_size""",
    "every adapter of --lora-modules is always loaded, whole and at its own rank": """
        enable_lora enable_tower_connector_lora fully_sharded_loras lora_dtype max_cpu_loras
        max_lora_rank max_loras""",
    "a request's fps and max_frames choose a video's frames": "media_io_kwargs video_pruning_rate",
    "HF_HUB_CACHE says where models are kept": "download_dir",
    "the token is read from HF_TOKEN": "hf_token",
    "--allow-origins is the only CORS setting": "allow_credentials allowed_headers allowed_methods",
    "only node 0 takes requests anyway": "headless",
    "there is one gateway": "api_server_count",
    "prompts are never logged; see --log-level, --log-format and --no-access-log": """
        collect_detailed_traces disable_access_log_for_endpoints disable_log_requests
        disable_log_stats enable_log_outputs enable_log_requests log_config_file log_error_stack
        max_log_len uvicorn_log_level""",
    "Chiasm has no such feature": """
        disable_fastapi_docs enable_force_include_usage enable_mfu_metrics enable_offline_docs
        enable_server_load_tracking enable_sleep_mode enable_tokenizer_info_endpoint
        kv_events_config profiler_config""",
}
IGNORED = {name: reason for reason, names in _REASONS.items() for name in names.split()}

# To ignore these would change answers, or drop a guard.
_REMEDIES = {
    "Give the adapter to --lora-modules, and ask for it by name": "default_mm_loras",
    "Put those files in a copy of the checkpoint": "hf_config_path tokenizer tokenizer_revision",
    "Give that to --hf-overrides": "disable_sliding_window rope_theta",
    "--no-image-urls refuses every URL": "allowed_media_domains",
    "Do that in a proxy in front of the gateway": """
        enable_ssl_refresh middleware root_path ssl_ca_certs ssl_cert_reqs ssl_ciphers""",
    "Chiasm loads no plug-ins": """
        io_processor_plugin logits_processors reasoning_parser_plugin scheduler_cls
        tool_parser_plugin worker_cls worker_extension_cls""",
    "Send return_token_ids in the request": "return_tokens_as_token_ids skip_tokenizer_init",
    "Start chiasm-llm on each host, and list them in the --llm of chiasm-gateway": """
        data_parallel_address data_parallel_rank data_parallel_rpc_port data_parallel_size_local
        data_parallel_start_rank kv_transfer_config""",
    "Leave it out if no client relies on it": """
        enable_mm_embeds enable_prompt_embeds pooler_config response_role tool_server
        trust_request_chat_template""",
}
REFUSED = {name: remedy for remedy, names in _REMEDIES.items() for name in names.split()}

_RENAMED = {
    "allowed_local_media_path": "allowed_image_folders",
    "enable_prefix_caching": "prefix_caching",
    "enforce_eager": "eager_mode",
    "max_num_seqs": "max_batch_size",
    "shutdown_timeout": "drain_timeout",
    "ssl_certfile": "tls_cert",
    "ssl_keyfile": "tls_key",
}
# The values at which these ask for nothing but what Chiasm does.
_ONLY_VALUES = {
    "convert": ("auto", "none"),
    "logprobs_mode": ("raw_logprobs",),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
}
SHORT_FLAGS = {
    "-O": "optimization_level",
    "-cc": "compilation_config",
    "-dcp": "decode_context_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-pp": "pipeline_parallel_size",
    "-q": "quantization",
    "-r": "node_rank",
    "-sc": "speculative_config",
    "-tp": "tensor_parallel_size",
}
# Flags that take several words.
LISTS = frozenset(
    """allowed_media_domains api_key collect_detailed_traces cuda_graph_sizes
    cudagraph_capture_sizes logits_processors lora_modules served_model_name""".split()  # noqa: SIM905
)
_SWITCH = re.compile(
    "(enable|disable(?!_access_log_for)|skip|trust|use)_.*|allow_credentials|async_scheduling|"
    "calculate_kv_scales|enforce_eager|exclude_tools_when_tool_choice_none|fully_sharded_loras|"
    "headless|interleave_mm_strings|language_model_only|log_error_stack|return_tokens_as_token_ids"
)
_DTYPES = {"half": "float16", "float": "float32"}
_FASTER_LOADERS = ("fastsafetensors", "instanttensor", "runai_streamer")
_STORED_QUANTIZATIONS = re.compile("awq.*|compressed.tensors|gptq.*|moe_wna16")
_NEUTRAL_SAMPLING = {
    "temperature": 1.0,
    **dict.fromkeys(("top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")),
}
# Flags that each set one key of --speculative-config.
_SPECULATION_KEYS = {
    "num_speculative_tokens": "num_speculative_tokens",
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
    "speculative_model": "model",
}
_NGRAM_METHODS = ("ngram", "[ngram]", "ngram_gpu", "suffix")
_MASTER_PORT, _BLOCK_TOKENS = 29501, 16  # vLLM's defaults


class IgnoredError(Exception):
    """A flag has no effect here, for the reason in the message."""


def is_switch(name: str) -> bool:
    return name in NAMES and bool(_SWITCH.fullmatch(name))


def translate(name: str, given: Mapping[str, Any]) -> Options:
    """Our options for one of the given ones. Raises `IgnoredError`, or `ValueError` to refuse it.

    A name that is not vLLM's comes back as it is.
    """
    value = given[name]
    if name in IGNORED:
        raise IgnoredError(IGNORED[name])
    if name in REFUSED:
        if value in (False, 0, "0", "", []) or (
            name == "tokenizer" and value == given.get("model")
        ):
            return {}
        raise ValueError(f"is not supported. {REFUSED[name]}")
    if name in _ONLY_VALUES:
        if value not in _ONLY_VALUES[name]:
            raise ValueError(f"can only be {' or '.join(_ONLY_VALUES[name])}")
        return {}
    if name in _CONVERTERS:
        return _CONVERTERS[name](value, given)
    return {_RENAMED.get(name, name): value}


def _integer(value: Any) -> int:
    """As vLLM reads them: 32k is 32,000 and 32K is 32,768."""
    if not (match := re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)([kmgKMG])", str(value))):
        raise ValueError(f"needs a whole number, not {value!r}")
    if match[1]:
        return int(match[1])
    base = 1024 if match[3].isupper() else 1000
    return round(float(match[2]) * int(base ** ("kmg".index(match[3].lower()) + 1)))


def _json(value: Any, kind: type) -> Any:
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise ValueError(f"needs a JSON {'object' if kind is dict else 'list'}")
    return value


def _api_keys(value: Any, _: Mapping[str, Any]) -> Options:
    keys = value if isinstance(value, list) else [value]
    if any("," in str(key) for key in keys):  # each part would become a shorter key
        raise ValueError("cannot take a key with a comma")
    return {"api_keys": keys}


def _limits(_: Any, given: Mapping[str, Any]) -> Options:
    value = given.get("limit_mm_per_prompt", {})
    if isinstance(value, str) and re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", value):  # before vLLM 0.9
        value = {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", value)}
    limits = {}
    for kind, limit in _json(value, dict).items():
        # Beside a count, the long form has only sizes for vLLM's memory profiling.
        if (count := limit.get("count") if isinstance(limit, dict) else limit) is not None:
            limits[kind] = count
    if given.get("language_model_only"):
        limits |= {"image": 0, "video": 0}
    return {"limit_mm_per_prompt": limits}


def _generation_defaults(_: Any, given: Mapping[str, Any]) -> Options:
    source = given.get("generation_config", "auto")
    if source not in ("auto", "vllm"):
        raise ValueError("can only be auto or vllm. Give --override-generation-config the values")
    changes = _json(given.get("override_generation_config", {}), dict)
    return {"override_generation_config": (_NEUTRAL_SAMPLING if source == "vllm" else {}) | changes}


def _config_overrides(_: Any, given: Mapping[str, Any]) -> Options:
    changes = _json(given.get("hf_overrides", {}), dict)
    if "rope_scaling" in given:
        changes = changes | {"rope_scaling": _json(given["rope_scaling"], dict)}
    return {"hf_overrides": changes}


def _ranks(_: Any, given: Mapping[str, Any]) -> Options:
    """A pipeline's stages become more tensor-parallel ranks, on the same GPUs."""
    sizes = [1, *(given[name] for name in given if name in ("tp", "tensor_parallel_size"))]
    ranks = _integer(sizes[-1])
    return {"tp": ranks * _integer(given.get("pipeline_parallel_size", 1))}


def _quantization(value: Any, _: Mapping[str, Any]) -> Options:
    if _STORED_QUANTIZATIONS.fullmatch(str(value)):
        raise IgnoredError("the format of quantized weights is read from the checkpoint")
    return {} if value == "None" else {"quantization": value}


def _speculation(_: Any, given: Mapping[str, Any]) -> Options:
    """N-grams are on already, and tune their own sizes."""
    config = _json(given.get("speculative_config", {}), dict)
    config = config | {key: given[name] for name, key in _SPECULATION_KEYS.items() if name in given}
    # With neither a method nor a model, vLLM drafts with the checkpoint's own MTP layer.
    method = str(config.get("method") or config.get("model") or "mtp")
    options: Options = {}
    if re.fullmatch(r"(\w+_)?mtp", method):
        options["draft_sources"] = f"{LlmOptions.draft_sources},mtp"
    elif method not in _NGRAM_METHODS:
        raise IgnoredError("Chiasm runs no draft model, and speculates from --draft-sources")
    if (tokens := config.get("num_speculative_tokens")) is not None:
        options["max_draft_tokens"] = min(_integer(tokens), MAX_DRAFT_TOKENS)
    return options


def _kv_cache_dtype(value: Any, _: Mapping[str, Any]) -> Options:
    if value in ("bfloat16", "float16"):
        raise IgnoredError("unless it is fp8, the KV cache has the type of --dtype")
    return {"kv_cache_dtype": "fp8" if value in ("fp8_e4m3", "fp8_e5m2") else value}


def _load_format(value: Any, _: Mapping[str, Any]) -> Options:
    if value in _FASTER_LOADERS:
        raise IgnoredError("Chiasm reads the same files with its own loader")
    if value not in ("auto", "safetensors", "pt"):
        raise ValueError("can only be auto, safetensors or pt")
    return {}


def _leader(_: Any, given: Mapping[str, Any]) -> Options:
    if _integer(given.get("nnodes", 1)) == 1:
        raise IgnoredError("it only matters with --nnodes")
    host, port = given.get("master_addr", "127.0.0.1"), given.get("master_port", _MASTER_PORT)
    return {"dist_addr": f"[{host}]:{port}" if ":" in str(host) else f"{host}:{port}"}


_CONVERTERS: dict[str, Callable[[Any, Mapping[str, Any]], Options]] = {
    "allowed_origins": lambda value, _: {"allow_origins": _json(value, list)},
    "api_key": _api_keys,
    "disable_uvicorn_access_log": lambda value, _: {"access_log": not value},
    "dtype": lambda value, _: {"dtype": _DTYPES.get(str(value), value)},
    "default_chat_template_kwargs": lambda value, _: {
        "default_chat_template_kwargs": _json(value, dict)
    },
    "generation_config": _generation_defaults,
    "hf_overrides": _config_overrides,
    "kv_cache_dtype": _kv_cache_dtype,
    "language_model_only": _limits,
    "limit_mm_per_prompt": _limits,
    "load_format": _load_format,
    "lora_modules": lambda value, _: {"lora_modules": read_adapters(value)},
    "master_addr": _leader,
    "master_port": _leader,
    "max_model_len": lambda value, _: (
        {} if str(value) in ("-1", "auto") else {"session_len": _integer(value)}
    ),
    "mm_processor_kwargs": lambda value, _: {"mm_processor_kwargs": _json(value, dict)},
    "num_gpu_blocks_override": lambda value, given: {
        "kv_cache_tokens": _integer(value) * _integer(given.get("block_size", _BLOCK_TOKENS))
    },
    "otlp_traces_endpoint": lambda value, _: {
        "otlp_endpoint": re.sub("^grpc://|^(?!https?://)", "http://", str(value), count=1)
    },
    "override_generation_config": _generation_defaults,
    "pipeline_parallel_size": _ranks,
    "quantization": _quantization,
    "rope_scaling": _config_overrides,
    **dict.fromkeys(("speculative_config", *_SPECULATION_KEYS), _speculation),
    "tensor_parallel_size": _ranks,
    "tp": _ranks,
    "uds": lambda value, _: {"host": f"unix:{value}"},
}

NAMES = frozenset((*IGNORED, *REFUSED, *_RENAMED, *_ONLY_VALUES, *_CONVERTERS))
