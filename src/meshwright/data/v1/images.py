"""Images: folders won over tables, any name with "test" in it was a split, and damaged EXIF cost the image."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageOps

from meshwright.config.diffusion import CaptionColumns
from meshwright.data.images import finding
from meshwright.data.images.captions import Beside
from meshwright.data.images.decoding import FORMATS, in_rgb, open_image
from meshwright.data.images.stored_image import Listing, StoredImage, is_image
from meshwright.data.images.tables import Columns
from meshwright.data.splits import grouped
from meshwright.data.v1.files import V1Tree, download_split, drop_unsplit, format_of, split_of, walk
from meshwright.data.v1.tables import V1TableRules
from meshwright.io.account import Account
from meshwright.io.buckets import is_url, locate, mirror, objects_at
from meshwright.io.hub import HubId


class WholeImage(StoredImage):
    """Decoded at its full size, whatever that takes."""

    __slots__ = ()
    cache_label = "WholePicture"

    def decode_file(self, roughly: bool, remarks: list[str]) -> Image.Image:
        image = open_image(self.read(), tuple(each for each in FORMATS if each != "HEIF"))
        if roughly:
            image.draft(None, (1, 1))
        ImageOps.exif_transpose(image, in_place=True)
        return in_rgb(image)


def _is_container(path: Path) -> bool:
    return bool(split_of(path.name) if path.suffix.lower() == ".bin" else finding.container(path))


def _is_table(path: Path) -> bool:
    return format_of(path) in ("csv", "tsv", "jsonl")


class V1ImageFinder:
    def __init__(self, name: str, columns: Columns) -> None:
        self.name = name
        self._columns = columns
        path = locate(name)
        self.reference = str(path)
        self._rules = V1TableRules()
        self._hub: HubId | None = None
        self._files: dict[str | None, list[Path]] = {}
        self._tree: V1Tree | None = None
        self._caption_of = Beside() if isinstance(columns, CaptionColumns) else None
        if is_url(name):
            shards = list(filter(finding.is_shard, objects_at(path)))
            keys = [split_of(str(each).removeprefix(str(path))) if "*" not in name else None for each in shards]
            self._files = grouped([mirror([each]) / each.name for each in shards], keys)
        elif path.is_dir():
            self._open_folder(path)
        elif named := finding.named_files(path):
            self._files = {None: named}
        else:
            self.reference = name
            self._hub = finding.image_dataset_named(name)

    def _open_folder(self, root: Path) -> None:
        files = list(walk(root, follow_links=True))
        images = [each for each in files if is_image(each.name) and self._rules.sees(each.name)]
        tree = V1Tree(root, images)
        by_folder = any(map(self._caption_of, images)) if self._caption_of else tree.has_classes
        for is_wanted in () if by_folder else (_is_container, _is_table):
            if found := list(filter(is_wanted, files)):
                self._files = grouped(found, [split_of(each.relative_to(root).as_posix()) for each in found])
                break
        else:
            self._tree = tree
            self._files = tree.splits
        drop_unsplit(self._files)

    def _files_of(self, split: str) -> Sequence[Path]:
        if split in ("unsplit", "all"):
            return self._files.get(None, [])
        return (
            list(filter(_is_container, download_split(self._hub, split))) if self._hub else self._files.get(split, [])
        )

    def first_of(self, *splits: str) -> tuple[str, Listing] | None:
        for split in splits:
            if files := self._files_of(split):
                listing = finding.merged([self._read(file) for file in files], self.name)
                return split, listing._replace(images=[WholeImage(*each) for each in listing.images])
        return None

    def _read(self, file: Path) -> Listing:
        if not is_image(file.name):
            return finding.read_file(file, self._columns, self._rules, Account())
        if self._caption_of:
            return Listing([StoredImage(str(file), self._caption_of(file), file)])
        return Listing([StoredImage(str(file), self._tree.class_of(file) if self._tree else None, file)])

    def use(self, split: str) -> None:
        """This reading keeps no account."""

    def notes(self) -> list[str]:
        return []
