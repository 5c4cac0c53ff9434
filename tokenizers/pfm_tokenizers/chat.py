"""Conversations as the ids that `transformers`' `apply_chat_template` gives them. Raises ValueError with a cause."""

import functools
import json
import os
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2.sandbox
import numpy as np
import tokenizers
from numpy.typing import NDArray

from pfm_tokenizers.tokenizer import Tokenizer

Messages = Sequence[dict[str, str]]  # each with a `role` and its `content`
Encoded = tuple[NDArray[Any], NDArray[Any]]  # ids, and which of them are the assistant's

# The markers are plain text, and a reply ends with the end token. So nothing needs a new embedding, which LoRA could
# not train. `generation` tells `transformers` which tokens are the assistant's.
_REPLY = "{% generation %}{{ message['content'] + eos_token }}{% endgeneration %}"
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '<|' + message['role'] + '|>\\n' }}"
    f"{{% if message['role'] == 'assistant' %}}{_REPLY}"
    "{% else %}{{ message['content'] }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
# For a model that only continues its prompt.
PLAIN = (
    f"{{% for message in messages %}}{{% if message['role'] == 'assistant' %}}{_REPLY}"
    "{% else %}{{ message['content'] }}{% endif %}{% endfor %}"
)
ROLES = ("system", "user", "assistant", "tool")
MARKERS = tuple(f"<|{role}|>" for role in ROLES)

_BRACKETED = re.compile(r"<+[^<>\s]+>+|\[/?[A-Z_]+\]")
_PROBE = "\ue000"  # in no template
_BATCH = 4096


def has_turns(tokenizer: Tokenizer) -> bool:
    return not str(tokenizer.config.get("chat_template") or PLAIN).endswith(PLAIN)


def with_template(tokenizer: Tokenizer, turns: bool = True) -> Tokenizer:
    """A tokenizer keeps a template of its own. Without `turns`, it gets one that only joins a prompt and its reply."""
    if has_turns(tokenizer):
        return tokenizer
    begins = any(each.id == tokenizer.bos_id for each in tokenizer.frames[0] if each.place == 0)
    template = TEMPLATE if turns else "{{ bos_token }}" * begins + PLAIN
    return Tokenizer(
        tokenizer.definition, tokenizer.config | {"chat_template": template, "split_special_tokens": False}
    )


def refuse_markers(messages: Messages, markers: Iterable[str]) -> None:
    for marker in markers:
        if any(marker in each["content"] for each in messages):
            raise ValueError(f"a message holds {marker!r}, which marks turns in the model's chat template. Remove it")


def without_markers(text: str, markers: Sequence[str]) -> str:
    """For what a model has written, which cannot be refused."""
    while marker := next((each for each in markers if each in text), None):
        text = text.replace(marker, " ")
    return text


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, source = tokenizer, tokenizer.config["chat_template"]
        if isinstance(source, list):
            source = next((each for each in source if each["name"] == "default"), source[0])["template"]
        self.source = re.sub(r"(\{%-?\s*)generation\b", r"\1if true", source.replace("endgeneration", "endif"))
        named = {key: token for key, token in tokenizer.config.items() if key.endswith("_token")}
        self._named = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items()}

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        options = {"trim_blocks": True, "lstrip_blocks": True, "extensions": ["jinja2.ext.loopcontrols"]}
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(**options)
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        return environment.from_string(self.source)

    @functools.cached_property
    def _native(self) -> tokenizers.Tokenizer:
        """It reads special tokens, and trims no offsets."""
        parts = json.loads(self.tokenizer.definition) | dict.fromkeys(("post_processor", "padding", "truncation"))
        return tokenizers.Tokenizer.from_str(json.dumps(parts))

    def render(self, messages: Messages, prompt: bool = False) -> str:
        """As a `prompt`, it ends where the assistant begins to write."""
        try:
            given = {"messages": messages, "add_generation_prompt": prompt, "tools": None, "documents": None}
            return self._template.render(given | self._named)
        except jinja2.TemplateError as error:
            raise ValueError(f"the model's chat template refuses this conversation ({error})") from None

    def _around(self, *roles: str) -> list[str]:
        """What the template writes before, between and after such messages."""
        return self.render([{"role": role, "content": _PROBE} for role in roles]).split(_PROBE)

    @functools.cached_property
    def end_id(self) -> int | None:
        """The token that ends the assistant's turn."""
        after = self._native.encode(self._around("user", "assistant")[-1]).ids
        return next((token for token in after if token in self.tokenizer.added.values()), None)

    @functools.cached_property
    def markers(self) -> list[str]:
        """The texts by which a message could pass for several."""
        around = self._around("user", "assistant", "user", "assistant")
        del around[3]  # where a template may begin the last reply with <think>
        found = [each for between in around[1:] for each in _BRACKETED.findall(between) or [between.strip()]]
        found += [token for token in self.tokenizer.added if token in "".join(around)]
        found += [token for token in self.tokenizer.specials if token in self.source]
        found += [str(self._named[f"{role}_token"]) for role in ("bos", "eos", "pad")]
        found += MARKERS if "<|user|>" in found else _BRACKETED.findall(around[0])
        return [each for each in dict.fromkeys(found) if each]

    def written(self, messages: Messages, since: int | None) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the assistant's stretches of it from message `since` on. With None, the text of a prompt."""
        refuse_markers(messages, self.markers)
        text, spans, stop = self.render(messages, prompt=since is None), [], 0
        if self.end_id is None:
            raise ValueError("the model's chat template ends a reply with no special token, so it could not stop")
        end = self.tokenizer.tokens[self.end_id]
        for index in range(len(messages) if since is None else since, len(messages)):
            if messages[index]["role"] == "assistant":
                start = len(os.path.commonprefix([self.render(messages[:index], prompt=True), text]))
                asked = messages[index - 1]["content"].strip() if index else ""
                if asked not in text[:start] or start < stop or end not in text[start:]:
                    raise ValueError("the model's chat template rewrites earlier turns, so the replies cannot be found")
                spans.append((start, stop := text.index(end, start) + len(end)))
        return text, spans

    def encode(self, written: Sequence[tuple[str, list[tuple[int, int]]]]) -> list[Encoded]:
        """The ids of each, and which of them reach into its stretches."""
        found = list[Any]()
        for first in range(0, len(written), _BATCH):
            texts, stretches = zip(*written[first : first + _BATCH], strict=True)
            for encoding, spans in zip(self._native.encode_batch(list(texts), False, False), stretches, strict=True):
                offsets, bounds = (np.array(each, int).reshape(-1, 2) for each in (encoding.offsets, spans))
                within = (offsets[:, 1:] > bounds[:, 0]) & (offsets[:, :1] < bounds[:, 1])
                found.append((np.array(encoding.ids, np.int32), within.any(1)))
        return found
