"""The server of a language model."""

from collections.abc import Sequence

from meshwright.engine.deployment import Deployment
from meshwright.engine.shapes import MAX_BATCH
from meshwright.errors import InputError
from meshwright.io.terminal import memory_size, progress, say
from meshwright.serve.reading import max_body_bytes
from meshwright.serve.routes import AddRoutes, build_app
from meshwright.serve.server import Server, ServerSettings
from meshwright.serve.worker import Worker


class LanguageServer(Server):
    def __init__(self, deployment: Deployment, settings: ServerSettings, more_routes: Sequence[AddRoutes] = ()) -> None:
        placement = deployment.placement
        max_batch = settings.max_batch or placement.default_max_batch
        cache_tokens = settings.cache_tokens or placement.default_cache_tokens(max_batch)
        if max_batch > MAX_BATCH:
            raise InputError(f"--max-batch is {max_batch:,}.", f"Give at most {MAX_BATCH}.")
        if settings.name in deployment.adapters:
            raise InputError(f"An adapter has the model's own name, {settings.name}.", "Rename one, or pass --name.")
        placement.check_states_fit(max_batch)
        cache_size = memory_size(placement.cache_bytes(max_batch, cache_tokens))
        if cache_tokens > (most := placement.most_cache_tokens(max_batch)):
            raise InputError(
                f"A KV cache of {cache_tokens:,} tokens takes {cache_size}.", f"Give --cache-tokens {most} or less."
            )
        super().__init__(settings)

        say("Model", f"{settings.name}: {memory_size(deployment.weight_bytes)} of weights a device")
        say("Devices", placement.description)
        if deployment.adapters:
            say("Adapters", ", ".join(deployment.adapters))
        engine = deployment.new_engine(max_batch, cache_tokens)
        sizes = engine.shapes.sizes
        with progress("Compiling", len(sizes), announce=True) as update:
            update(0, f"steps of {', '.join(map(str, sizes))} tokens")
            for replica in engine.replicas:
                replica.warm_up(lambda done: update(done, f"{done} of {len(sizes)} sizes"))
        copies = f" on each of {len(engine.replicas)} replicas" if len(engine.replicas) > 1 else ""
        self.limits = {
            "context": engine.context,
            "max_batch": max_batch,
            "max_queue": settings.max_queue,
            "cache_tokens": cache_tokens,
            "max_body_bytes": max_body_bytes(engine.context),
        }
        say(
            "Limits",
            f"{engine.context:,} tokens a sequence; {max_batch} at once{copies} and {settings.max_queue} waiting; "
            f"{cache_tokens:,} tokens of KV cache ({cache_size}); "
            f"bodies of {memory_size(self.limits['max_body_bytes'])}",
        )
        self.worker = Worker(engine, settings.max_queue)
        self.set_up(build_app(deployment, self.worker, settings.name, self.access, more_routes), self.worker)
