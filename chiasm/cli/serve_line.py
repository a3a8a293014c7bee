"""Reads the command line of `chiasm serve`, in our spelling or vLLM's, and its --config file.

Typer stops at the first mistake. This module reports them all, and hands Typer a clean line.
"""

import difflib
import json
import os
import re
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import typer

from chiasm.core.errors import FatalError
from chiasm.options import vllm
from chiasm.options.declaring import as_argument, flag

_FLAG = re.compile(r"(--[^.=]+|-O|-[a-zA-Z]+)((?:\.[^=]+)?)(?:(?:=|(?<=-O)(?=\d))(.*))?", re.DOTALL)


class ServeLine:
    """One command line. `command` is the Click command that will get the result."""

    def __init__(self, command: Any, warn: Callable[[str], None]) -> None:
        self._command = command
        self._warn = warn
        self._own = {p.name: p for p in command.params if p.param_type_name == "option"}
        # Options by their name with underscores, a later one outranking an earlier.
        self._given: dict[str, Any] = {}
        self._problems: list[str] = []
        # Until the model is known, a word after a flag's value may be MODEL, not a further value.
        self._has_model = False

    def arguments(self, words: Sequence[str]) -> list[str]:
        """The same line in our own options. Raises `FatalError` with every problem in it."""
        if "--help" in words or "-h" in words:
            return ["--help"]
        self._has_model = any(word.partition("=")[0] in ("--model", "--config") for word in words)
        self._read_words(deque(words))
        if path := self._given.pop("config", None):
            typed, self._given = self._given, {}
            self._read_config(Path(path))
            for name, value in typed.items():
                self._set(name, value)
        if "model" not in self._given:
            self._problems.append("MODEL is missing: give a hub id or a checkpoint folder.")
        ours = self._translate()
        self._apply_vllms_defaults(ours)
        if self._problems:
            heading = f"The command line has {len(self._problems)} problems:"
            listed = [heading, *self._problems] if len(self._problems) > 1 else self._problems
            raise FatalError("\n  ".join(listed))
        return [*ours.values(), "--", str(self._given["model"])]

    def _read_words(self, words: deque[str]) -> None:
        while words:
            word = words.popleft()
            if word == "--":
                while words:
                    self._set_model(words.popleft())
            elif match := _FLAG.fullmatch(word):
                self._read_flag(match[1], match[2].split(".")[1:], match[3], words)
            else:
                self._set_model(word)

    def _read_flag(self, typed: str, keys: list[str], value: Any, words: deque[str]) -> None:
        """`keys` are those of vLLM's dotted form, as in --limit-mm-per-prompt.video 0."""
        name = vllm.SHORT_FLAGS.get(typed) or typed.removeprefix("--").replace("-", "_")
        if self._is_switch(name) or self._is_switch(name.removeprefix("no_")):
            if value is not None:
                self._problems.append(f"{typed} takes no value.")
            self._set(name.removeprefix("no_"), not name.startswith("no_"))
            return
        if not self._is_known(name):
            self._unknown(typed, name)
            while self._has_model and _starts_with_value(words):
                words.popleft()
            return
        if value is None and (not words or words[0].startswith("--")):
            if name != "hf_token":  # whose value is optional
                self._problems.append(f"{typed} needs a value.")
            return
        value = words.popleft() if value is None else value
        if name == "model":
            self._set_model(value)
            return
        if name in vllm.LISTS:
            value = [value]
            while self._has_model and _starts_with_value(words):
                value.append(words.popleft())
        if keys:
            value = _with_key(self._given.get(name), keys, value)
        self._set(name, value)

    def _read_config(self, path: Path) -> None:
        import yaml

        try:
            config = yaml.safe_load(path.read_bytes()) or {}
        except (OSError, yaml.YAMLError) as error:
            raise FatalError(f"Cannot read --config {path}: {error}") from None
        if not isinstance(config, dict):
            raise FatalError(f"{path} must map option names to values, as in `port: 8000`.")
        for key, value in config.items():
            name = str(key).removeprefix("--").replace("-", "_")
            switch = name.removeprefix("no_")
            if value is None:
                continue
            if name == "config" or not (self._is_known(name) or self._is_switch(switch)):
                self._unknown(f"{key} in {path}", name)
            elif isinstance(value, bool) != self._is_switch(switch):
                wanted = "a value" if isinstance(value, bool) else "true or false"
                self._problems.append(f"{key} in {path} needs {wanted}.")
            else:
                self._set(switch, value if name == switch else not value)

    def _translate(self) -> dict[str, str]:
        ours: dict[str, str] = {}
        for name in self._given:
            try:
                for own, value in vllm.translate(name, self._given).items():
                    if own != "model":
                        ours[own] = self._checked(own, value)
            except vllm.IgnoredError as reason:
                self._warn(f"{flag(name)} is ignored: {reason}.")
            except ValueError as error:
                self._problems.append(f"{flag(name)} {str(error).rstrip('.')}.")
        if str(self._given.get("pipeline_parallel_size", 1)) != "1" and "tp" in ours:
            self._warn(f"There is no pipeline parallelism, so its GPUs join in {ours['tp']}.")
        return ours

    def _checked(self, name: str, value: Any) -> str:
        if isinstance(value, dict):
            value = json.dumps(value, default=str)
        elif isinstance(value, list):
            value = ",".join(map(str, value))
        argument = as_argument(name, value)
        try:
            self._command.make_context("serve", ["MODEL", argument])
        except typer.BadParameter as error:
            raise ValueError(f"has a bad value: {error.message}") from None
        return argument

    def _apply_vllms_defaults(self, ours: dict[str, str]) -> None:
        """A line that was written for vLLM may rely on its address, and on its variables."""
        is_vllms = bool(self._given.keys() & vllm.NAMES - self._own.keys())
        if is_vllms and not {"host", "port"} <= ours.keys() and "uds" not in self._given:
            self._warn(
                "The default address is 127.0.0.1:23333. For vLLM's, give --host 0.0.0.0 and "
                "--port 8000."
            )
        if os.environ.get("VLLM_BATCH_INVARIANT") == "1":
            ours.setdefault("batch_invariant", flag("batch_invariant"))
        has_keys = {"api_keys", "api_keys_file"} & ours.keys() or os.environ.get("CHIASM_API_KEYS")
        if (key := os.environ.get("VLLM_API_KEY")) and not has_keys:
            if is_vllms and "," not in key:
                ours["api_keys"] = as_argument("api_keys", key)
            elif is_vllms:
                self._problems.append("VLLM_API_KEY cannot hold a key with a comma.")
            else:
                self._warn("VLLM_API_KEY is ignored, so no key is needed. Set CHIASM_API_KEYS.")

    def _set(self, name: str, value: Any) -> None:
        self._given.pop(name, None)
        self._given[name] = value

    def _set_model(self, word: str) -> None:
        if "model" in self._given:
            self._problems.append(f"{word!r} is one word too many after {self._given['model']!r}.")
        else:
            self._given["model"], self._has_model = word, True

    def _is_known(self, name: str) -> bool:
        return name in self._own or name in vllm.NAMES or name == "model"

    def _is_switch(self, name: str) -> bool:
        return bool(self._own[name].is_flag) if name in self._own else vllm.is_switch(name)

    def _unknown(self, typed: str, name: str) -> None:
        near = difflib.get_close_matches(name, [*self._own, *vllm.NAMES], n=1, cutoff=0.8)
        hint = f" Did you mean {flag(near[0])}?" if near and near != [name] else ""
        self._problems.append(f"{typed} is not an option.{hint}")


def _starts_with_value(words: deque[str]) -> bool:
    return bool(words) and words[0] != "--" and not _FLAG.fullmatch(words[0])


def _with_key(earlier: Any, keys: list[str], text: str) -> Any:
    """`earlier`, a JSON object or its text, with the value at this path of keys set."""
    if not keys:
        return _parsed(text)
    found = _parsed(earlier) if isinstance(earlier, str) else earlier
    found = found if isinstance(found, dict) else {}
    return found | {keys[0]: _with_key(found.get(keys[0]), keys[1:], text)}


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
