"""Find a conversation in a record, in the layouts that instruction and preference data come in."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from pfm_core.fields import lookup
from pfm_core.tasks import columns

Messages = list[dict[str, str]]  # each with a `role` and its `content`
Record = dict[str, Any]

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("instruction", "prompt", "question", "input")
REPLIES = ("completion", "output", "response", "answer")

_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "tool": "tool"}
_ROLES |= dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")  # as in Anthropic's transcripts


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _message(given: Any) -> dict[str, str]:
    speaker = str(named("role", "from")(given) if isinstance(given, dict) else None).strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f"has the message {given!r:.60}, whose `role` should be system, user, assistant or tool")
    if given.get("tool_calls"):
        raise ValueError("has `tool_calls`, which pfm does not read. Write them into the content")
    content = named("content", "value", "text")(given)
    if isinstance(content, list):
        content = "".join(columns.text(part.get("text") if isinstance(part, dict) else part) for part in content)
    return turn(_ROLES[speaker], columns.text(content))


def _turns(value: Any, role: str) -> Messages:
    """A list of messages, a transcript, or else a text, which is that `role`'s."""
    listed = columns.listed(value)
    listed = [listed] if type(listed) is dict else listed if isinstance(listed, list) else []
    is_cell = isinstance(value, str)  # which may as well be a reply that happens to be JSON
    marks = (isinstance(each, dict) and (not is_cell or named("role", "from")(each)) for each in listed)
    if any(marks):
        return list(map(_message, listed))
    text = columns.text(value).strip("\n") if isinstance(value, columns.Several) else columns.text(value)
    lead, *parts = _SPEAKER.split(text)
    if lead or parts[:1] != ["Human"] or "Assistant" not in parts[::2]:
        return [turn(role, text)]
    found = [turn(_ROLES[who.lower()], said.strip()) for who, said in zip(parts[::2], parts[1::2], strict=True)]
    return found[: -1 if role == "user" and not found[-1]["content"] else None]


def prompt(value: Any) -> Messages:
    return _turns(value, "user")


def reply(value: Any) -> Messages:
    return _turns(value, "assistant")


def named(*names: str) -> Callable[[Record], Any]:
    """The value under the first of the `names` that a record has."""
    return lambda record: next((value for name in names if (value := lookup(record, name, None)) is not None), None)


def _usual_prompt(record: Record) -> Any:
    """An instruction comes with its input."""
    if (instruction := named("instruction")(record)) is None:
        return named(*PROMPTS)(record)
    context = named("input", "context", "instances.0.input")(record)
    return "\n\n".join(part for part in (columns.text(instruction), columns.text(context or "")) if part.strip())


def _usual_conversation(record: Record) -> Any:
    """A preference's transcript serves too."""
    found = [named(*CHATS)(record), _usual_prompt(record)]
    if (chosen := named("chosen")(record)) and reply(chosen)[1:]:
        found.append(chosen)
    return next((each for each in found if each is not None), None)


class Usual(NamedTuple):
    """Where a role is looked for, if `columns` does not say."""

    names: tuple[str, ...]  # of which a table's header has one
    find: Callable[[Record], Any]  # gives None if the record has no such thing


USUAL_PROMPT = Usual(PROMPTS, _usual_prompt)
USUAL_CONVERSATION = Usual((*CHATS, *PROMPTS, "chosen"), _usual_conversation)
USUAL_REPLY = Usual(REPLIES, named(*REPLIES, "instances.0.output"))


def with_system(system: str | None, messages: Messages) -> Messages:
    wanted = system and system.strip() and not (messages and messages[0]["role"] == "system")
    return [turn("system", str(system)), *messages] if wanted else messages


def unanswered(messages: Messages) -> Messages:
    """Up to the last turn that is not the assistant's."""
    return messages[: max((n for n, each in enumerate(messages, 1) if each["role"] != "assistant"), default=0)]


def plain_text(messages: Messages) -> str:
    """For people, and for models without a chat template."""
    if len(messages) == 1:
        return messages[0]["content"]
    return "\n".join(f"{each['role']}: {each['content']}" for each in messages)
