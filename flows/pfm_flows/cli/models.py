"""The commands that take a model."""

import os
from typing import Annotated

import typer
from rich.text import Text

from pfm_core.errors import Mistake
from pfm_flows.cli import displays
from pfm_flows.cli.console import Json, Model, answering, show
from pfm_flows.cli.tasks import Columns, Header, task_settings

app = typer.Typer()


@app.command()
def fill(
    model: Model,
    text: Annotated[str, typer.Argument(help="With [MASK] or <mask> for each gap.")],
    top_k: Annotated[int, typer.Option(min=1, help="Guesses for each gap.")] = 5,
    as_json: Json = False,
) -> None:
    """Fill the gaps in a text."""
    from pfm_core.inference import masks
    from pfm_core.inference.placement import on_device

    with answering(as_json) as answer:
        answer |= masks.fill(on_device(model), text, top_k)
        if not as_json:
            show(displays.fillings(answer))


@app.command()
def embed(
    model: Model,
    destination: Annotated[
        str,
        typer.Argument(help="A .parquet or .jsonl file; for texts also .npy; for words also word2vec's .txt or .bin."),
    ],
    data: Annotated[str | None, typer.Option(metavar="FILE", help="Texts: a table, or one on each line.")] = None,
    texts: Annotated[list[str] | None, typer.Option("--text", help="A text; can be repeated.")] = None,
    columns: Columns = "",
    header: Header = None,
    as_json: Json = False,
) -> None:
    """Write a vector for each of some texts, or else for each word that the model knows."""
    from pfm_core.inference import vectors
    from pfm_core.inference.placement import on_device
    from pfm_core.inference.vector_files import vector_writer
    from pfm_core.tasks.examples import read_examples
    from pfm_core.tasks.settings import TaskFile

    with answering(as_json) as answer:
        write, texts = vector_writer(destination, of_words=not (data or texts)), texts or []
        if data:
            if os.path.abspath(data) == os.path.abspath(destination):
                raise Mistake(f"{destination} holds the texts. Write the vectors to another file.")
            settings = task_settings(TaskFile, task="pseudo-perplexity", columns=columns, header=header)
            texts += read_examples(data if "://" in data else os.path.abspath(data), settings, answered=False)["text"]
        loaded = on_device(model)
        texts, found = (texts, vectors.text_vectors(loaded, texts)) if texts else vectors.word_vectors(loaded)
        write(texts, found)
        answer |= {"path": destination, "vectors": len(found), "width": found.shape[1]}
        show(Text(f"Wrote {len(found):,} vectors of width {found.shape[1]} to {destination}."), as_json)


@app.command()
def attention(
    model: Model,
    text: Annotated[str, typer.Argument(help="A sentence.")],
    destination: Annotated[str, typer.Argument(help="A .png file.")] = "attention.png",
    layer: Annotated[int | None, typer.Option(min=1, help="Draws each head of this layer, counted from 1.")] = None,
    as_json: Json = False,
) -> None:
    """Draw where a model looks as it reads: in each layer, the mean of the heads."""
    import pfm_core
    from pfm_core import storage
    from pfm_core.inference.attention_maps import attention_maps
    from pfm_flows.monitoring import plots

    with answering(as_json) as answer:
        if not destination.lower().endswith(".png"):
            raise Mistake(f"Cannot draw to {destination}: end the name with .png.")
        tokens, weights = attention_maps(pfm_core.load(model), text)
        if (layer or 1) > len(weights):
            raise Mistake(f"--layer {layer}: the model has {len(weights)} layers.")
        maps, title = (weights[layer - 1], f"layer {layer}, head") if layer else (weights.mean(1), "layer")
        storage.write(destination, plots.attention(tokens, {f"{title} {n}": each for n, each in enumerate(maps, 1)}))
        answer |= {"path": destination, "tokens": tokens, "weights": maps.tolist()}
        show(Text(f"Wrote {destination}."), as_json)
