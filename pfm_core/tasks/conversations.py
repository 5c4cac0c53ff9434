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
_LISTED = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']\s*:""")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")  # as in Anthropic's transcripts


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def is_null(value: Any) -> bool:
    return value is None or value != value


def named(*names: str) -> Callable[[Any], Any]:
    """The value under the first of the `names` that a record has."""
    return lambda record: next((value for name in names if not is_null(value := lookup(record, name, None))), None)


def _role(given: Any) -> str | None:
    return _ROLES.get(str(named("role", "from")(given)).strip().lower())


def _message(given: Any) -> dict[str, str]:
    if not (role := _role(given)):
        raise ValueError(f"has the message {given!r:.60}, whose `role` should be system, user, assistant or tool")
    if given.get("tool_calls"):
        raise ValueError("has `tool_calls`, which pfm does not read. Write them into the content")
    if not {"content", "value", "text"} & {key.lower() for key in given}:
        raise ValueError(f"has the message {given!r:.60}, which has no `content`")
    content = named("content", "value", "text")(given)
    if isinstance(content, list):
        content = "".join(columns.text(part.get("text") if isinstance(part, dict) else part) for part in content)
    return turn(role, columns.text("" if content is None else content))


def _messages(value: Any, role: str) -> Messages | None:
    """If it is a list of them, or a table's cell with one. A reply may also just happen to be JSON."""
    if not isinstance(value, str):
        listed = [value] if type(value) is dict else value if isinstance(value, list) else []
        return list(map(_message, listed)) if any(isinstance(each, dict) for each in listed) else None
    if not _LISTED.match(value):
        return None
    listed = columns.listed(re.sub(r"\}\n +\{", "}, {", value.strip()))  # numpy prints no commas
    if isinstance(listed, str):
        raise ValueError("begins like a list of messages, but is not one in JSON. It may have been cut off")
    is_chat = _role(listed[-1]) == "assistant" if role == "assistant" else any(map(_role, listed))
    return list(map(_message, listed)) if is_chat else None


def _turns(value: Any, role: str) -> Messages:
    """A list of messages, a transcript, or else a text, which is that `role`'s."""
    if messages := _messages(value, role):
        return messages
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


def _usual_prompt(record: Record) -> Any:
    """The first that is filled in, with any input. Only an instruction never holds that already."""
    filled = {name: value for name in PROMPTS if str(value := named(name)(record)).strip() and value is not None}
    name, asked = next(iter(filled.items()), ("", named(*PROMPTS)(record)))
    if not isinstance(asked, str) or _LISTED.match(asked):
        return asked
    contexts = (named(each)(record) for each in ("input", "context", "instances.0.input"))
    context = next((columns.text(each) for each in contexts if each is not None and str(each).strip()), "")
    return asked if context in asked * (name != "instruction") else f"{asked}\n\n{context}".lstrip("\n")


def _usual_chat(record: Record) -> Any:
    """A column of such a name may also hold an id."""
    found = named(*CHATS)(record)
    is_cell = isinstance(found, str) and (_LISTED.match(found) or _SPEAKER.match(found))
    return found if is_cell or isinstance(found, list) else None


def _usual_transcript(record: Record) -> Any:
    chosen = named("chosen")(record)
    return chosen if chosen and reply(chosen)[1:] else None


def _first(*finders: Callable[[Record], Any]) -> Callable[[Record], Any]:
    return lambda record: next((found for find in finders if (found := find(record)) is not None), None)


class Usual(NamedTuple):
    """Where a role is looked for, if `columns` does not say."""

    names: tuple[str, ...]  # of which a table's header has one
    find: Callable[[Record], Any]  # gives None if the record has no such thing


USUAL_SYSTEM = Usual((), named("system", "system_prompt"))
USUAL_PROMPT = Usual((), _first(_usual_prompt, _usual_chat))
USUAL_CONVERSATION = Usual((*CHATS, *PROMPTS), _first(_usual_chat, _usual_prompt, _usual_transcript))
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
