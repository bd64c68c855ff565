"""What the server counts, for Prometheus."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from meshwright.engine.engine import Engine
from meshwright.engine.serving import Serving

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    """Every server's."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.responses = self.counter("http_responses", "Responses of the API, by HTTP status.", "status")

    def counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, "meshwright", registry=self.registry)

    def histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, namespace="meshwright", registry=self.registry, buckets=_SECONDS)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(name, meaning, namespace="meshwright", registry=self.registry).set_function(read)


class EngineMetrics(Metrics):
    def __init__(self, engine: Serving) -> None:
        super().__init__()
        counter = self.counter
        histogram = self.histogram
        self.texts = counter(
            "texts", "Sequences that have ended, by reason: stop, length, cancelled or error.", "reason"
        )
        self.prompt_tokens = counter("prompt_tokens", "Tokens of the prompts that have been read.")
        self.reused_tokens = counter("reused_prompt_tokens", "Those of them that were already in the KV cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens that have been generated.")
        self.first_token = histogram("first_token_seconds", "From a sequence's arrival to its first token.")
        self.duration = histogram("text_seconds", "From a sequence's arrival to its last token.")
        replicas = engine.replicas

        def summed(name: str, meaning: str, read: Callable[[Engine], float]) -> None:
            self.gauge(name, meaning, lambda: sum(map(read, replicas)))

        summed("running_texts", "Sequences in the batch.", lambda each: len(each.running))
        summed("waiting_texts", "Sequences in the queue.", lambda each: each.num_waiting)
        held = "Share of the KV cache that running sequences hold."
        summed("cache_use_ratio", held, lambda each: each.cache_use / len(replicas))
        if speculations := [each.speculation for each in replicas if each.speculation]:
            self.gauge(
                "drafted_tokens", "Tokens guessed so far.", lambda: sum(each.num_drafted for each in speculations)
            )
            self.gauge(
                "accepted_tokens", "Those that were right.", lambda: sum(each.num_right for each in speculations)
            )
