"""Reads a pool's metrics as Prometheus would."""

import urllib.request

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, url):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as answer:
            self.text = answer.read().decode()
        self.samples = [s for family in text_string_to_metric_families(self.text) for s in family.samples]

    def total(self, name, **labels):
        return sum(s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items())

    def labels(self, name, label):
        return {sample.labels[label] for sample in self.samples if sample.name == name}
