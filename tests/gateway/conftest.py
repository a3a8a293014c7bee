import pytest

from tests.support.gateways import THINKING_TEMPLATE
from tests.support.scripted_llm import scripted_gateway, with_markup_tokens


@pytest.fixture(scope="session")
def thinker(tiny, tmp_path_factory):
    """A checkpoint without weights, whose template thinks and calls tools as Qwen3.5's does."""
    folder = with_markup_tokens(tiny, tmp_path_factory.mktemp("models") / "thinker")
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def scripted(thinker):
    """A gateway for that checkpoint, before an LLM service that follows a script."""
    with scripted_gateway(thinker, reasoning_parser="qwen3", served_model_name="a/m,n") as gateway:
        yield gateway
