"""The model families, one file each, by their `model_type`."""

from types import MappingProxyType

from warmline.models import gpt2, llama
from warmline.models.family import Config, Family

FAMILIES = MappingProxyType({"gpt2": gpt2.FAMILY, "llama": llama.FAMILY})


def family_of(config: Config) -> Family:
    family = FAMILIES.get(str(config.get("model_type")))
    if family is None:
        raise config.refuse(
            "model_type", f"choose a model of a supported architecture: {', '.join(FAMILIES)}"
        )
    return family
