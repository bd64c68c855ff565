"""Uploads an export to the Hugging Face hub."""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from meshwright.errors import InputError, MeshwrightError, first_line
from meshwright.io.buckets import is_url
from meshwright.io.ownership import recorded_files
from meshwright.io.terminal import say, working
from meshwright.store.export_folder import CARD

_LOG_IN = "Run `hf auth login` with a token that may write, or set HF_TOKEN."


class Destination:
    def __init__(self, name: str, public: bool, folder: Path) -> None:
        """Checks the name and the token, before the export's long work. Nothing is made on the hub yet."""
        if is_url(folder):
            raise InputError("An export is pushed from a local folder.", "Name one in place of the bucket.")
        try:
            huggingface_hub.utils.validate_repo_id(name)
        except errors.HFValidationError as error:
            raise InputError(f"{name[:100]!r} cannot name a model on the hub.", "Write OWNER/NAME.") from error
        if not huggingface_hub.get_token():
            raise InputError("Pushing needs a token for the hub, and this machine has none.", _LOG_IN)
        self._api = huggingface_hub.HfApi()
        self._public = public
        self._folder = folder
        with _explained("Nothing was exported."):
            user = self._api.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError("This machine's token for the hub may only read.", _LOG_IN)
        self.repository = name if "/" in name else f"{user['name']}/{name}"

    def push(self) -> str:
        """Sends what the export wrote and the card, and none of the user's other files. Gives the model's address."""
        names = list(map(glob.escape, {*recorded_files(self._folder), CARD}))
        with _explained(f"The export is whole, in {self._folder}."), working("Pushing", f"to {self.repository}"):
            address = self._api.create_repo(self.repository, private=not self._public, exist_ok=True)
            self._api.upload_folder(
                repo_id=self.repository,
                folder_path=self._folder,
                allow_patterns=names,
                commit_message="Export from Meshwright",
            )
        say("Pushed", str(address))
        return str(address)


@contextlib.contextmanager
def _explained(state: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises its HTTP library's errors too.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            raise InputError(f"The hub refused this machine's token ({status}). {state}", _LOG_IN) from error
        problem = f"The hub could not be reached, or failed: {first_line(error)} {state}"
        raise MeshwrightError(problem, "Check the network, and run the command again with --overwrite.") from error
