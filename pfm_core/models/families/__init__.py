"""The families that pfm trains and loads. To add one, write its file and list it here."""

from pfm_core.models.families.family import Family
from pfm_core.models.families.gpt2 import GPT2
from pfm_core.models.families.llama import LLAMA
from pfm_core.models.families.qwen3 import QWEN3

FAMILIES = {family.name: family for family in (QWEN3, LLAMA, GPT2)}

__all__ = ["FAMILIES", "Family"]
