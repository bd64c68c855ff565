"""Writes scalars as TensorBoard reads them: a TFRecord file of `Event` messages."""

import contextlib
import socket
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from meshwright.data.tfrecords import to_frame
from meshwright.io.protobuf import ProtoField, message_class

_SESSION_START = 1
_Event = message_class(
    {
        "Event": [
            ProtoField(name="wall_time", number=1, type="TYPE_DOUBLE"),
            ProtoField(name="step", number=2, type="TYPE_INT64"),
            ProtoField(name="file_version", number=3, type="TYPE_STRING"),
            ProtoField(name="summary", number=5, type_name="Summary"),
            ProtoField(name="session_log", number=7, type_name="SessionLog"),
        ],
        "Summary": [ProtoField(name="value", number=1, type_name="Value", label="LABEL_REPEATED")],
        # A list of one, as a plain field that is zero would be left out. On the wire the two are the same.
        "Value": [
            ProtoField(name="tag", number=1, type="TYPE_STRING"),
            ProtoField(
                name="simple_value", number=2, type="TYPE_FLOAT", label="LABEL_REPEATED", options={"packed": False}
            ),
        ],
        "SessionLog": [ProtoField(name="status", number=1, type="TYPE_INT32")],
    }
)


@contextlib.contextmanager
def open_events(folder: Path, first_step: int) -> Iterator[IO[bytes]]:
    folder.mkdir(exist_ok=True)
    # The nanoseconds keep a run that restarts within the same second from writing over its events.
    name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{time.time_ns()}"
    with (folder / name).open("wb") as file:
        _write(file, file_version="brain.Event:2")
        # This tells TensorBoard to drop what an earlier file holds from this step on.
        _write(file, step=first_step, session_log={"status": _SESSION_START})
        yield file


def write_scalars(file: IO[bytes], step: int, scalars: Mapping[str, float]) -> None:
    values = [{"tag": name, "simple_value": [value]} for name, value in scalars.items()]
    _write(file, step=step, summary={"value": values})


def _write(file: IO[bytes], **fields: Any) -> None:
    file.write(to_frame(_Event(wall_time=time.time(), **fields).SerializeToString()))
    file.flush()
