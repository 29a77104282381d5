"""Finds and checks a LoRA adapter, with the chat template and end tokens saved beside it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from warmline.backends.plan import BackendPlan
from warmline.errors import InputError, LoadError
from warmline.inputs.chat_template import ChatTemplate
from warmline.inputs.tokenizer import Tokenizer
from warmline.lora.adapter import Adapter, about_adapter
from warmline.lora.files import find_adapter, paging_bytes
from warmline.lora.reader import AdapterReader
from warmline.runtime.generation_defaults import end_tokens
from warmline.weights.sources.folder import FolderSource

logger = logging.getLogger("warmline")


@dataclass(frozen=True)
class AdapterLoader:
    reader: AdapterReader
    model_name: str
    tokenizer: Tokenizer
    template: ChatTemplate  # the model's own
    plans: Sequence[BackendPlan]  # whose memory an adapter takes
    max_rank: int | None

    def load(self, name: str, source: str | Path) -> Adapter:
        """Validates every tensor, then drops them: a LoRA slot reads them again when needed."""
        if not isinstance(name, str) or not 0 < len(name) <= 256 or not name.isprintable():
            raise InputError(
                f"an adapter's name is 1 to 256 printable characters, not {name!r:.80}"
            )
        try:
            return self._load(name, source)
        except InputError as error:
            raise about_adapter(name, error) from error

    def _load(self, name: str, source: str | Path) -> Adapter:
        path, pinned = find_adapter(source)
        contents = self.reader.read(path)
        if contents.rank > (self.max_rank or contents.rank):
            raise LoadError(f"its rank of {contents.rank} is above max_lora_rank")
        base = contents.config.base_model
        # Only a warning: the same weights go by many names, and a GGUF's is longer.
        if base and Path(base).name.lower() not in self.model_name.lower():
            logger.warning(
                "the adapter %r was trained on %s, not on %s", name, base, self.model_name
            )
        size = sum(plan.adapter_bytes(contents.patches) for plan in self.plans)
        # Each rank reads the whole of it, into the host's memory.
        paging = paging_bytes(path, contents.patches) * sum(p.shares_memory for p in self.plans)
        adapter = Adapter(
            name, str(source), path, pinned, contents.digest, contents.checksum, size, paging
        )
        return self._with_chat_settings(adapter) if path.is_dir() else adapter

    def _with_chat_settings(self, adapter: Adapter) -> Adapter:
        """Trainers save the tokenizer beside an adapter, often with a new template or end token."""
        saved, tokenizer = FolderSource(adapter.path), self.tokenizer
        own_special = saved.special_tokens()
        special = {**tokenizer.special, **own_special}
        # A copy of the model's template says nothing new, and must not undo `chat_template`.
        sources = saved.template_sources()
        has_new_end = special.get("eos_token") != tokenizer.special.get("eos_token")
        is_new = sources and (sources != self.template.sources or has_new_end)
        template = ChatTemplate(sources, special) if is_new else None
        ends = end_tokens(tokenizer, own_special, [saved.generation_config()])
        unknown = [token for token in saved.added_tokens() if tokenizer.id_of(token) is None]
        if unknown and tokenizer.is_present:
            logger.warning(
                "the adapter %r has tokens that the model's tokenizer lacks, such as %.80s; "
                "to use them, load the model with tokenizer=%s",
                *(adapter.name, unknown[0], adapter.source),
            )
        return replace(adapter, template=template, eos_tokens=ends)
