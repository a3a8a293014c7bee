"""Gives a command a gateway to talk to: a running one, or that of a deployment of its own."""

import contextlib
from collections.abc import Iterator

from chiasm.client.gateway import Gateway
from chiasm.client.pictures import is_url
from chiasm.runtime.launcher import DeploymentSettings, PrivateDeployment


@contextlib.contextmanager
def connect(settings: DeploymentSettings, api_key: str | None) -> Iterator[Gateway]:
    """Starts the services, unless the model is given as the URL of running ones."""
    timeout_s = settings.common.request_timeout
    if is_url(settings.model):
        yield Gateway(settings.model, timeout_s, api_key)
    else:
        with PrivateDeployment(settings) as services:
            yield Gateway(services.url, timeout_s, check_alive=services.check_alive)
