"""Client-side rendering for llama.cpp's server, which treats a final assistant message as a prefill."""

from typing import Any, NoReturn

import jinja2
import openai
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forearm.models.chat_template import ChatTemplate


class ServerTokenizer:
    """The part of a transformers tokenizer that `ChatTemplate` uses, from the server's `/props`."""

    def __init__(self, properties: dict[str, Any]) -> None:
        self.chat_template: str = properties["chat_template"]
        self.added_tokens_decoder: dict[int, Any] = {}
        self._special_tokens = {name: properties.get(name) or "" for name in ("bos_token", "eos_token")}
        self._environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._environment.globals["raise_exception"] = _raise_template_error
        self._templates: dict[str, jinja2.Template] = {}

    def get_chat_template(self, *_: object) -> str:
        return self.chat_template

    def apply_chat_template(self, messages: list[Any], *, chat_template: str, **kwargs: Any) -> str:
        """The BOS token is omitted, because the server's completions endpoint adds it."""
        if chat_template not in self._templates:
            self._templates[chat_template] = self._environment.from_string(chat_template)
        text = self._templates[chat_template].render(messages=messages, **self._special_tokens, **kwargs)
        return text.removeprefix(self._special_tokens["bos_token"])


def fetch_chat_template(client: openai.OpenAI, model_id: str) -> ChatTemplate | None:
    """Return the chat template if the server is llama.cpp's. No other server has `/props`."""
    url = str(client.base_url).rstrip("/").removesuffix("/v1") + "/props"
    try:
        properties = client.get(
            url, cast_to=object, options={"params": {"model": model_id}, "max_retries": 0}
        )
    except (openai.APIStatusError, ValueError):
        return None
    if not (isinstance(properties, dict) and properties.get("chat_template")):
        return None
    return ChatTemplate(ServerTokenizer(properties), None)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
