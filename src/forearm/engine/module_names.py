"""The names of a text decoder's modules, which depend on the class that loads the checkpoint."""

import re
from typing import Any

DECODER_PREFIX_PATTERN = re.compile(r"(?:model\.language_model|language_model\.model|model)\.")
"""The decoder's name in a multimodal class, in one before transformers 4.52, and in a text-only class."""


def get_decoder_name(model: Any) -> str:
    decoder = model.get_decoder()
    return str(next(name for name, module in model.named_modules() if module is decoder))


def replace_decoder_prefix(module_name: str, decoder_name: str) -> str:
    match = DECODER_PREFIX_PATTERN.match(module_name)
    return f"{decoder_name}.{module_name[match.end() :]}" if match else module_name
