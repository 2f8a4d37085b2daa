"""A model's chat template: the Jinja text that lays out a conversation as it was trained on."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

from burnjax.core import InputError
from burnjax.models.hub import Pretrained


def chat_prompt(source: Pretrained, messages: Sequence[Mapping[str, str]]) -> str:
    """Return the text after which the assistant's answer comes, with all its special tokens."""
    if path := source.files.optional("chat_template.jinja"):
        template = path.read_text(encoding="utf-8")
    else:
        template = source.files.settings("tokenizer_config.json").get("chat_template") or ""
    if isinstance(template, list):
        template = next((x["template"] for x in template if x["name"] == "default"), "")
    if not template:
        raise InputError(f"{source.files.folder} has no chat template. Leave out --chat.")
    try:
        from jinja2 import TemplateError, sandbox
    except ImportError:
        raise InputError(
            "A chat template needs the jinja2 package. Install burnjax[hub]."
        ) from None

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    # A template is code from a download, so it gets no access to Python.
    jinja = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = lambda x, **options: json.dumps(
        x, **{"ensure_ascii": False} | options
    )
    try:
        prompt: str = jinja.from_string(template).render(
            messages=messages,
            add_generation_prompt=True,
            raise_exception=refuse,
            strftime_now=datetime.datetime.now().strftime,
            **source.special_tokens(),
        )
    except TemplateError as error:
        raise InputError(f"The chat template of {source.files.folder} failed: {error}") from None
    return prompt
