"""vLLM's flags and defaults that have no effect here, each of which must say so."""

import pytest

from chiasm.models.checkpoint import Checkpoint
from chiasm.models.overrides import overridden
from chiasm.options import GatewayOptions, vllm
from chiasm_gateway.generation.model import ServedModel


@pytest.mark.parametrize(
    "name, value", [("load_format", "fastsafetensors"), ("data_parallel_backend", "mp")]
)
def test_a_flag_that_affects_speed_alone_is_ignored(name, value):
    with pytest.raises(vllm.IgnoredError):
        vllm.translate(name, {name: value})


def test_a_load_format_with_other_weights_is_refused():
    with pytest.raises(ValueError, match="can only be"):
        vllm.translate("load_format", {"load_format": "dummy"})


def test_a_default_penalty_is_not_dropped_in_silence(tiny, tmp_path, caplog):
    changes = {"generation_config.json": {"presence_penalty": 1.5, "frequency_penalty": 0}}
    ServedModel(overridden(Checkpoint.open(str(tiny)), changes, tmp_path / "m"), GatewayOptions())
    assert "presence_penalty" in caplog.text and "frequency_penalty" not in caplog.text
