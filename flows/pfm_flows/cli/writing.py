"""The commands in which a model writes."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer
from rich.text import Text

from pfm_core.errors import Mistake
from pfm_flows.cli.console import Json, Model, answering, show
from pfm_flows.cli.tasks import Beams, Stop, stops
from pfm_flows.summary import printable

app = typer.Typer()

MaxTokens = Annotated[int, typer.Option(min=1, help="The most tokens to write.")]
Temperature = Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")]
TopK = Annotated[int, typer.Option(min=0, help="Chooses among so many of the likeliest tokens; 0 is all.")]
TopP = Annotated[float, typer.Option(min=0, max=1, help="Then among the fewest that have this share of the chances.")]
Seed = Annotated[int, typer.Option(min=0)]


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue.")] = "",
    max_tokens: MaxTokens = 100,
    temperature: Temperature = 0.8,
    top_k: TopK = 50,
    top_p: TopP = 1,
    stop: Stop = None,
    seed: Seed = 0,
    beams: Beams = None,
    as_json: Json = False,
) -> None:
    """Continue a prompt, or with an encoder-decoder answer it."""
    from pfm_core.inference import generation
    from pfm_core.inference.placement import on_device

    with answering(as_json) as answer:
        loaded, more = on_device(model), {"top_k": top_k, "top_p": top_p, "stop": stops(stop), "seed": seed}
        text = generation.generate(loaded, prompt, max_tokens, temperature, **more, beams=beams or 1)
        answer |= {"prompt": prompt, "text": text}
        if not as_json:
            print(printable(prompt * (loaded.architecture.output == "next") + text))


@app.command()
def chat(
    model: Model,
    system: Annotated[str | None, typer.Option(help="Instructions that stand before the conversation.")] = None,
    max_tokens: MaxTokens = 512,
    temperature: Temperature = 0.7,
    top_k: TopK = 50,
    top_p: TopP = 1,
    stop: Stop = None,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Talk to a model, a line at a time. /new forgets the conversation, and /quit or Ctrl-D ends it."""
    from pfm_core.inference.conversation import Conversation
    from pfm_core.inference.generation import Sampling
    from pfm_core.inference.placement import on_device

    with answering(as_json) as answer:
        talk = Conversation(
            on_device(model), Sampling(max_tokens, temperature, top_k, top_p, stops(stop), seed), system
        )
        transcript: list[dict[str, Any]] = answer.setdefault("messages", [])
        screen, is_live = sys.stderr if as_json else sys.stdout, sys.stdin.isatty()
        for line in _lines(is_live):
            if line == "/new":
                talk.messages = []
                continue
            try:
                for part in talk.reply(line):
                    print(printable(part), end="", file=screen, flush=True)
                transcript += talk.messages[-2:]
            except (Mistake, KeyboardInterrupt) as error:  # a person can try again
                if not is_live:
                    raise
                show(Text(printable(str(error) or " Interrupted."), "red"), on_stderr=True)
            print(end="\n" * (1 + is_live), file=screen, flush=True)


def _lines(is_live: bool) -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 (with it, `input` has editing and a history)

    if is_live:
        show(Text("/new forgets the conversation, and /quit or Ctrl-D ends it.", "dim"), on_stderr=True)
    with suppress(EOFError):
        while (line := printable(input("> " * (is_live and sys.stdout.isatty())).strip())) != "/quit":
            if line:
                yield line
