"""Small encoded videos, each of one colour and one pitch, with the colour's name as its subtitle."""

from fractions import Fraction

import av
import numpy as np

import meshwright

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (30, 50, 220), "yellow": (230, 220, 30)}
_TOWER = {"layers": 2, "width": 16, "mlp": 32, "heads": 2}
SMALL = {"video": _TOWER, "audio": _TOWER, "text": _TOWER | {"layers": 1}, "video_patch": [2, 8], "audio_patch": 200}
SMALL |= {"word_width": 8, "video_audio_width": 16, "video_text_width": 8}


def write(path, frames=None, frame_rate=10, sound=None, rate=8000, layout="mono", codecs=("libx264", "aac"), turn=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    timed = []
    with av.open(str(path), "w") as file:
        if frames is not None:
            video = file.add_stream(codecs[0], frame_rate, width=frames.shape[2], height=frames.shape[1])
            video.codec_context.gop_size, video.codec_context.bit_rate = 12, 400_000
            if turn:
                video.set_display_rotation(turn)
        if sound is not None:
            audio = file.add_stream(codecs[1], rate, layout=layout)
            whole = av.AudioFrame.from_ndarray(np.repeat(sound.astype(np.float32), audio.channels)[None], "flt", layout)
            whole.rate, whole.pts, whole.time_base = rate, 0, Fraction(1, rate)
            timed += [*audio.encode(whole), *audio.encode()]
        if frames is not None:
            timed += [packet for each in frames for packet in video.encode(av.VideoFrame.from_ndarray(each, "rgb24"))]
            timed += video.encode()
        file.mux(sorted(timed, key=lambda packet: packet.dts * packet.time_base))
    return path


def coloured(path, name, seed=0, sound=True, text=True):
    random = np.random.default_rng(seed)
    frames = np.clip(random.normal(COLOURS[name], 20, (8, 24, 32, 3)), 0, 255).astype(np.uint8)
    tone = 0.5 * np.sin(np.arange(6400) * 0.2 * (1 + list(COLOURS).index(name)) + random.uniform(0, 6))
    write(path, frames, sound=tone if sound else None)
    if text:
        path.with_suffix(".srt").write_text(f"1\n00:00:00,000 --> 00:00:00,800\nA {name} wall.\n")
    return path


def config(data):
    return {
        "model": {"name": "vatt-tiny", "architecture": SMALL, "dropout": 0.1},
        "data": {"path": str(data), "frames": 4, "frame_rate": 8, "image_size": 16, "sample_rate": 4000, "words": 4},
        "augment": {"hue": 0.02, "crop_min": 0.5},
        "optimizer": {"lr": 1e-2, "epsilon": 1e-4, "clip_norm": 0},
        "batch_size": 12,
        "steps": 60,
        "validate_every": 30,
    }


def train(data, out, settings=None, **options):
    return meshwright.train(config(data), out=out, settings=settings, **{"cpu_devices": 1} | options)
