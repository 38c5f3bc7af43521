"""Reading a scrape, and the queries that we ship."""

import json

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support.on_ray import ROOT

FILES = ROOT / "helm" / "files"


class Scrape:
    def __init__(self, client):
        response = client.get("/metrics")
        assert response.status_code == 200 and "version=0.0.4" in response.headers["content-type"], (
            response.text
        )
        self.text = response.text
        self.samples = [
            each for family in text_string_to_metric_families(self.text) for each in family.samples
        ]
        assert len({(each.name, *sorted(each.labels.items())) for each in self.samples}) == len(self.samples)

    def matching(self, name, **labels):
        return [each for each in self.samples if each.name == name and labels.items() <= each.labels.items()]

    def __call__(self, name, **labels):
        """The sum over any other labels."""
        found = self.matching(name, **labels)
        assert found, name
        return sum(each.value for each in found)


def alert_rules():
    return yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"][0]["rules"]


def dashboard_queries():
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]
