"""A client of a `shoal serve --json` process on loopback."""

import json

import httpx2
from mesh_processes import TIMEOUT
from prometheus_client.parser import text_string_to_metric_families


class ServedModel:
    def __init__(self, process):
        self.process, url = process, json.loads(process.expect("url", "out"))["url"]
        self.http = httpx2.Client(base_url=url, timeout=TIMEOUT, trust_env=False)

    def complete(self, **body):
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["text"]

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = [sample.value for family in families for sample in family.samples if sample.name == name]
        return value

    def states(self):
        """The state of each node of the mesh but the coordinator, by name."""
        return {node["name"]: node["state"] for node in self.http.get("/mesh").json()["nodes"][1:]}
