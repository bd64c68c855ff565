"""Opens the clips that a command names, by the reading that it is to use, as labelled clips or as pairs."""

from collections.abc import Sequence

from meshwright.config.contrastive import ClipData
from meshwright.data.clips.catalogue import Catalogue, Clip
from meshwright.data.clips.finding import ClipFinder, ClipSource
from meshwright.data.columns import TableRules
from meshwright.data.v1 import clips as v1
from meshwright.errors import InputError
from meshwright.io.account import Account


def open_clip_sources(names: Sequence[str], data: ClipData, every_file: bool = False) -> list[ClipSource]:
    if data.reading == 1:
        return [v1.V1ClipFinder(name, data.columns) for name in names]
    rules = TableRules(data.splits, data.quoted, data.multi_label)
    return [ClipFinder(name, data.columns, rules, data.labels, every_file) for name in names]


def labelled_clips(catalogue: Catalogue, task: str) -> list[Clip]:
    clips = catalogue.whole("pictures" if task == "action" else "sound")
    without = [each for each in clips if each.label is None]
    if len(without) == len(clips):
        raise InputError(
            f"The clips of {catalogue.name} have no labels.",
            "Put each class in a folder of its own, or list them in a CSV with the header path,label.",
        )
    account = Account()
    account.skip("clip", "with no label", *(each.name for each in without))
    catalogue.notes += account.notes(catalogue.name)
    return [each for each in clips if each.label is not None]


def paired_clips(catalogue: Catalogue, seconds: float, num_narrations: int) -> list[Clip]:
    clips = catalogue.cut(seconds, num_narrations, "pictures")
    if not any(each.texts or each.recording.has_sound for each in clips):
        raise InputError(
            f"The videos of {catalogue.name} have neither sound nor text to be paired with.",
            "Put an .srt or .vtt file of the same name beside each, or list them in a CSV with the header path,text.",
        )
    return clips
