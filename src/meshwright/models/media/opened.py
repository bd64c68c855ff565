"""What `meshwright.load` gives for a model of images or clips."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from meshwright.models.media.embeddings import Embeddings, Match
from meshwright.models.media.labelling import Prediction

if TYPE_CHECKING:
    from meshwright.models.media.jobs import Jobs


class MediaModel:
    """Made by `meshwright.load`. `inputs` are one or a list of: paths of files or folders, PIL images and arrays.

    An image's array has height, width and channels, and a clip's has frames before those.
    """

    def __init__(self, jobs: "Jobs") -> None:
        self._jobs = jobs

    @property
    def classes(self) -> list[str]:
        """Empty unless it was trained to classify."""
        return list(self._jobs.encoder.model.classes)

    def predict(
        self, inputs: Any, *, top: int = 3, labels: str | Sequence[str] | None = None, template: str | None = None
    ) -> list[Prediction]:
        """Labels each image or clip. A model that reads text takes any `labels`, each put into the `template`."""
        return self._jobs.predict(inputs, top, labels, template).predictions

    def embed(self, inputs: Any = (), *, sentences: str | Sequence[str] = ()) -> Embeddings:
        """A long recording is cut into clips. A file that has been embedded before is not read again."""
        return self._jobs.embed(inputs, sentences).embeddings

    def search(self, sentence: str, among: Any, *, top: int = 3) -> list[Match]:
        """The best matches `among` inputs, `Embeddings`, or the .npz file that they were saved to."""
        return self._jobs.search(among, [sentence], top).matches[sentence]
