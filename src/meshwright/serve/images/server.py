"""Loads a cascade, and compiles it for each size of batch, with guidance and without."""

from collections.abc import Callable

import numpy as np

from meshwright.io.terminal import counted, memory_size, progress, say
from meshwright.models.imagen.editing import Edit
from meshwright.models.imagen.inference import Cascade
from meshwright.serve.images.bodies import MAX_IMAGES, MAX_STEPS
from meshwright.serve.images.painter import Painter
from meshwright.serve.images.routes import MAX_BODY_BYTES, build_image_app
from meshwright.serve.server import Server, ServerSettings

_USUAL_BATCH = 4


class ImageServer(Server):
    def __init__(self, open_cascade: Callable[[], Cascade], settings: ServerSettings) -> None:
        super().__init__(settings)
        cascade = open_cascade()
        cascade.announce()
        most = min(settings.max_batch or _USUAL_BATCH, MAX_IMAGES)
        cascade.fixed_batch_sizes = sizes = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})

        first = cascade.chain[0]
        prompt = first.classes.names[0] if first.classes and first.classes.names else ""
        blank = Edit.of(np.zeros((2, 2, 3), np.uint8), None, None)
        guidances = (1, 2) if any(stage.can_guide for stage in cascade.chain) else (1,)
        with progress("Compiling", len(sizes), announce=True) as update:
            for done, size in enumerate(sizes):
                update(done, f"{done} of {len(sizes)} sizes of batch")
                for guidance in guidances:
                    brief = cascade.sampling_with(
                        {"samples.steps": 1, "samples.guidance": guidance, "samples.negative": None}
                    )
                    brief.images(brief.order([prompt], size, 0, blank), lambda *_: None)
            update(len(sizes), f"{len(sizes)} of {len(sizes)} sizes of batch")

        self.limits = {
            "max_batch": most,
            "max_queue": settings.max_queue,
            "max_body_bytes": MAX_BODY_BYTES,
            "max_images": MAX_IMAGES,
            "max_steps": MAX_STEPS,
        }
        say(
            "Limits",
            f"{counted(most, 'image')} at once, {MAX_IMAGES} a request and {settings.max_queue} waiting; "
            f"{MAX_STEPS:,} steps; bodies of {memory_size(MAX_BODY_BYTES)}",
        )
        painter = Painter()
        self.set_up(build_image_app(cascade, painter, settings.name, settings.max_queue, self.access), painter)
