"""Loads a model of images or clips, and compiles it for each size of batch."""

from meshwright.io.terminal import counted, memory_size, progress, say
from meshwright.models.media.encoder import Decoded
from meshwright.models.media.jobs import Jobs
from meshwright.serve.media.batcher import Batcher
from meshwright.serve.media.routes import MAX_BODY_BYTES, build_media_app
from meshwright.serve.server import Server, ServerSettings


class MediaServer(Server):
    def __init__(self, jobs: Jobs, settings: ServerSettings) -> None:
        super().__init__(settings)
        encoder = jobs.encoder
        model = encoder.model
        classes = f", {len(model.classes):,} classes" if model.classes else ""
        say("Model", f"{settings.name}: for {model.medium}s{' and text' if model.reads_text else ''}{classes}")
        jobs.announce(None)
        self.batcher = batcher = Batcher(encoder, settings.max_batch)

        blank = Decoded("", [encoder.blank()])
        batches: list[list] = [[blank] * size for size in batcher.sizes] + [[""] * size for size in batcher.text_sizes]
        with progress("Compiling", len(batches), announce=True) as update:
            for done, batch in enumerate(batches):
                update(done, f"{done} of {len(batches)} sizes of batch")
                batcher.run(batch)
            if model.reads_text:
                encoder.match(batcher.run([blank])[0], batcher.run([""])[0][None])
            _ = encoder.widths
            update(len(batches), f"{len(batches)} of {len(batches)} sizes of batch")

        max_body_bytes = MAX_BODY_BYTES[model.medium]
        self.limits = {
            "max_batch": batcher.sizes[-1],
            "max_queue": settings.max_queue,
            "max_body_bytes": max_body_bytes,
        }
        say(
            "Limits",
            f"{counted(batcher.sizes[-1], model.medium)} at once and {settings.max_queue} waiting; "
            f"bodies of {memory_size(max_body_bytes)}",
        )
        self.set_up(build_media_app(jobs, batcher, settings.name, settings.max_queue, self.access), batcher)
