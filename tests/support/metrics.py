"""Reads Prometheus pages."""

import subprocess

from prometheus_client.parser import text_string_to_metric_families

from tests.support.programs import program


class Scrape:
    def __init__(self, *pages):
        families = [family for page in pages for family in text_string_to_metric_families(page)]
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels, of which there must be one."""
        found = self.series(name, **labels)
        assert found, f"there is no {name}{labels}"
        return sum(sample.value for sample in found)

    def series(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]


def promtool_complaints(page):
    """All but one, about the colon in the names that inference routers have fixed."""
    command = [program("promtool"), "check", "metrics"]
    done = subprocess.run(command, input=page, capture_output=True, text=True)
    lines = (done.stdout + done.stderr).splitlines()
    return [line for line in lines if not (line.startswith("vllm:") and "contain ':'" in line)]
