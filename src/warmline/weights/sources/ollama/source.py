"""A GGUF, with the parameters and template that its Ollama manifest adds."""

import logging
from collections.abc import Mapping
from typing import Any

from warmline.errors import LoadError
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.tokenizer import Tokenizer
from warmline.weights.sources.gguf.source import GGUFSource
from warmline.weights.sources.ollama.go_template import to_jinja
from warmline.weights.sources.ollama.store import OllamaModel

logger = logging.getLogger("warmline")

# From a Modelfile's names to generation_config.json's.
_PARAMETERS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_new_tokens",
    "stop": "stop_strings",
}
# These size Ollama's own runner. Ours are options, and the memory plan.
_RUNNER_PARAMETERS = {"num_ctx", "num_keep", "num_batch", "num_gpu", "num_thread", "use_mmap"}


class OllamaSource(GGUFSource):
    def __init__(self, model: OllamaModel) -> None:
        super().__init__(model.weights)
        self._ollama = model

    def generation_config(self) -> Mapping[str, Any]:
        given = self._ollama.parameters
        if unused := ", ".join(sorted(given.keys() - _PARAMETERS.keys() - _RUNNER_PARAMETERS)):
            logger.warning("%s sets %s, which Warmline does not apply", self._ollama.name, unused)
        settings = {_PARAMETERS[name]: given[name] for name in given.keys() & _PARAMETERS}
        if settings.get("max_new_tokens") in (-1, -2):  # no cap, and fill the context
            del settings["max_new_tokens"]
        return {**super().generation_config(), **settings}

    def chat_template(self, tokenizer: Tokenizer) -> ChatTemplate:
        """The GGUF's own is the one that the model was trained on, so it comes first."""
        own, go = super().chat_template(tokenizer), self._ollama.go_template
        # A bare prompt marks a base model, or one whose chat format is in Ollama's own code.
        if own.sources or "".join(go.split()) in ("", "{{.Prompt}}"):
            return own
        try:
            jinja = to_jinja(go)
        except LoadError as error:
            logger.warning("%s can't chat until chat_template is set: %s", self._ollama.name, error)
            return own
        # Ollama leaves the first token to the tokenizer, where a Jinja template writes it.
        adds_bos = tokenizer.encode("")[:1] == [tokenizer.bos_id]
        if adds_bos and not go.startswith(tokenizer.special["bos_token"]):
            jinja = "{{ bos_token }}" + jinja
        return ChatTemplate({"default": jinja}, tokenizer.special)
