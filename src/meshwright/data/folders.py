"""Lists the files below a folder, and names whatever it does not enter."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from meshwright.io.account import Account

_MODEL_MARKS = ("config.json", "adapter_config.json")


def list_files(root: Path, account: Account) -> list[Path]:
    """In name order, a folder's files before its subfolders. Links are followed, and no folder is read twice."""
    files = []
    real_root = root.resolve()
    followed = {real_root}

    def obstacle(folder: Path) -> str | None:
        if folder.name.startswith((".", "__MACOSX", "@eaDir")):
            return "hidden from view"
        if any(os.path.lexists(folder / mark) for mark in _MODEL_MARKS):
            return "holding a run or a model"
        if folder.is_symlink():
            target = folder.resolve()
            above = followed.intersection((target, *target.parents))
            if real_root.is_relative_to(target) or any(_is_in_view(target, each) for each in above):
                return "linked to what is read already"
            followed.add(target)
        return None

    def on_error(error: OSError) -> None:
        account.skip("folder", f"that cannot be listed ({error.strerror})", shown(Path(error.filename), root))

    for folder, children, names in os.walk(root, onerror=on_error, followlinks=True):
        obstacles = {child: obstacle(Path(folder, child)) for child in sorted(children)}
        children[:] = [child for child, reason in obstacles.items() if reason is None]
        for child, reason in obstacles.items():
            if reason:
                account.skip("folder", reason, shown(Path(folder, child), root))
        for path in (Path(folder, name) for name in sorted(names)):
            if path.name.startswith((".", "~$")):  # The second is Excel's lock.
                account.skip("hidden file", "", shown(path, root))
            elif not path.is_file():
                account.skip("file", "with nothing to read, such as a broken link", shown(path, root))
            else:
                files.append(path)
    return files


def _is_in_view(path: Path, root: Path) -> bool:
    return not any(part.startswith(".") for part in path.relative_to(root).parts)


def shown(path: Path, root: Path) -> str:
    """A path as a note names it: from the folder that the user gave."""
    return str(path).removeprefix(f"{root}/")


def close_files(account: Account, root: Path, files: Iterable[Path], used: Collection[Path], reason: str) -> None:
    """Names each file that was not used."""
    account.skip("file", reason, *(shown(each, root) for each in files if each not in used))
