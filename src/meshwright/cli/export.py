"""`meshwright export`."""

from typing import Annotated

from typer import Argument, Option

import meshwright
from meshwright.cli import options
from meshwright.cli.output import print_json, print_text
from meshwright.io.ownership import recorded_files


def export(
    model: options.Model,
    folder: Annotated[str, Argument(metavar="DIR", help="A new folder.")],
    format: Annotated[
        str,
        Option(
            metavar="NAME",
            help="hf is the model's own library's, and peft its adapters alone. A language model also has gguf and "
            "mtj; an image or clip model timm or onnx; and a diffusion model diffusers or safetensors.",
        ),
    ] = "hf",
    dtype: Annotated[
        str | None,
        Option(
            metavar="TYPE",
            help="float32, bfloat16 or float16; for gguf also q8_0 or q4_0. "
            "By default float32, or for gguf float16, unless --slim.",
        ),
    ] = None,
    shards: Annotated[
        int | None, Option(help="For mtj: its cores_per_replica. By default as it was, or up to 8.")
    ] = None,
    slim: Annotated[bool, Option("--slim", help="For mtj: no optimiser state, and by default bfloat16.")] = False,
    config: options.MtjConfig = None,
    tokenizer: options.Tokenizer = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier export in DIR.")] = False,
    push: Annotated[str | None, Option(metavar="OWNER/NAME", help="Then upload it to the Hugging Face hub.")] = None,
    public: Annotated[bool, Option("--public", help="Make a new model on the hub public, not private.")] = False,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Write a folder that another library loads, with a model card. This runs on the CPU, with no mesh."""
    from meshwright import registry
    from meshwright.parallel.devices import find_hardware

    format, dtype = registry.export_format(format, dtype, shards, slim)
    find_hardware(platform or "cpu", cpu_devices)  # By default, leaves the accelerators to a run in progress.
    path = meshwright.export(
        model,
        folder,
        format=format,
        dtype=dtype,
        shards=shards,
        slim=slim,
        config=config,
        tokenizer=tokenizer,
        overwrite=overwrite,
        push=push,
        public=public,
    )
    files = sorted({name.partition("/")[0] for name in recorded_files(path)})
    if json:
        print_json({"path": path, "format": format, "dtype": dtype, "files": files})
    else:
        print_text(f"Wrote {folder}: {', '.join(files)}")
