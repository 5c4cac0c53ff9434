"""Tell the recipe's `notify` of a failure, a stall or a rejection, through a Prefect block."""

import asyncio
import html
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any
from uuid import UUID

from pfm_core.errors import Mistake
from pfm_core.redaction import redacted
from pfm_flows.recipe import Recipe

_PATIENCE_SECONDS = 20


def _receiver(recipe: Recipe) -> Any:
    import prefect.blocks.notifications  # noqa: F401 (which makes its blocks loadable)
    from prefect.blocks.core import Block
    from prefect.blocks.webhook import Webhook

    if not (given := recipe.notify and recipe.notify.get_secret_value()):
        return None
    if given.startswith("$") and not (given := os.environ.get(variable := given[1:], "")):
        raise Mistake(f"notify: the environment variable {variable} is not set.")
    if "://" in given:
        return Webhook(url=given)
    try:
        return Block.load(given)
    except ValueError:
        raise Mistake("notify: the Prefect server has no such block.") from None


def check_receiver(recipe: Recipe) -> None:
    _receiver(recipe)


def notify(recipe: Recipe, event: str, message: str, flow_run: UUID, warn: Callable[[str], None]) -> None:
    """Also emits `pfm.run.EVENT`, for the server's automations."""
    from prefect.events import emit_event

    facts = {"event": event, "recipe": recipe.name, "message": redacted(message), "flow_run": str(flow_run)}
    emit_event(f"pfm.run.{event}", {"prefect.resource.id": f"prefect.flow-run.{flow_run}"}, payload=facts)
    try:
        if receiver := _receiver(recipe):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own event loop is running in this one
                thread.submit(copy_context().run, asyncio.run, _send(receiver, facts)).result()
    except Exception as error:  # whose text may hold the secret URL
        warn(f"The notification was not delivered: {error if isinstance(error, Mistake) else type(error).__name__}")


async def _send(receiver: Any, facts: dict[str, str]) -> None:
    # Chat services show `text`, and read angle brackets in it as mentions and links.
    subject = f"pfm: {facts['recipe']} {facts['event']}"
    text = html.escape(facts["message"], quote=False)
    async with asyncio.timeout(_PATIENCE_SECONDS):
        if hasattr(receiver, "call"):
            (await receiver.call(facts | {"text": f"{subject}. {text}"})).raise_for_status()
        else:
            await receiver.notify(text, subject)
