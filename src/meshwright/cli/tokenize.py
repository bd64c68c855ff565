"""`meshwright tokenize`."""

import dataclasses
from typing import Annotated

from typer import Argument, Option

from meshwright.cli import options
from meshwright.cli.output import print_json, print_text
from meshwright.errors import InputError
from meshwright.io.account import Account
from meshwright.io.buckets import locate
from meshwright.io.terminal import counted


def tokenize(
    source: Annotated[
        str, Argument(metavar="INPUT", help="A .txt, .jsonl.zst, .xz or .tar.gz file, or a folder of them.")
    ],
    name: Annotated[str, Argument(metavar="NAME", help="The output is NAME_{sequences}.tfrecords.")],
    output_dir: Annotated[str, Option(metavar="DIR", help="A folder, or gs://BUCKET/FOLDER.")] = ".",
    seq_len: Annotated[int, Option(min=2, max=2**20, help="The config's seq. A record has one token more.")] = 2048,
    tokenizer: Annotated[str, Option(metavar="MODEL", help="Whose tokenizer to use.")] = "openai-community/gpt2",
    normalize_with_ftfy: Annotated[bool, Option("--normalize-with-ftfy", help="Mend the text, to NFKC.")] = False,
    normalize_with_wikitext_detokenize: Annotated[
        bool, Option("--normalize-with-wikitext-detokenize", help="Undo WikiText's spacing.")
    ] = False,
    min_unique_tokens: Annotated[int, Option(help="Leave out sequences with fewer different tokens.")] = 0,
    n_repack_epochs: Annotated[int, Option(min=1, help="Repeat the data, packed anew each time.")] = 1,
    seed: Annotated[int, Option(help="Fixes the shuffles.")] = 10,
    preserve_data_order: Annotated[bool, Option("--preserve-data-order", help="Do not shuffle.")] = False,
    verbose: Annotated[bool, Option("--verbose", help="Show each file, and the text that is left out.")] = False,
    mesh: options.Mesh = None,
    platform: options.Platform = None,
    cpu_devices: options.CpuDevices = None,
    json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Turn text into a TFRecord file of token sequences, as mesh-transformer-jax trains on."""
    from meshwright.compat.mtj.documents import find_inputs
    from meshwright.compat.mtj.repack import Repacking, repack
    from meshwright.store.location import tokenizer_folder
    from meshwright.text.tokenizer import Tokenizer

    target = locate(output_dir or ".") / name
    if not name.strip() or name.endswith("/"):
        raise InputError(f"NAME is {name!r}.", "Give the start of the file's name, such as my_data.")
    account = Account()
    files = find_inputs(source, account)
    how = Repacking(
        seq_len=seq_len,
        ftfy=normalize_with_ftfy,
        wikitext=normalize_with_wikitext_detokenize,
        min_unique_tokens=min_unique_tokens,
        epochs=n_repack_epochs,
        seed=seed,
        preserve_order=preserve_data_order,
        verbose=verbose,
    )
    result = repack(files, target.parent, target.name, Tokenizer(tokenizer_folder(tokenizer)), how, account)
    account.warn(source)
    if json:
        print_json(dataclasses.asdict(result))
        return
    print_text(f"Wrote {result.path}: {counted(result.sequences, 'sequence')} of {seq_len + 1:,} tokens.")
    excluded = f", and {counted(result.excluded_sequences, 'repetitive sequence')}" if result.excluded_sequences else ""
    print_text(
        f"Read {counted(result.documents, 'document')} of {counted(result.tokens, 'token')} in all. "
        f"Dropped {counted(result.dropped_tokens, 'token')} at the end{excluded}."
    )
