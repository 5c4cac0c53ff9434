"""The families that pfm trains and loads. To add one, write its file and list it here."""

from pfm_core.models.families.bart import BART
from pfm_core.models.families.bert import ALBERT, BERT, DISTILBERT, ELECTRA, ROBERTA, SPANBERT, XLM_ROBERTA
from pfm_core.models.families.family import Family
from pfm_core.models.families.gpt import GPT1, GPT2
from pfm_core.models.families.llama import LLAMA, MISTRAL, QWEN2, QWEN3
from pfm_core.models.families.modernbert import MODERNBERT
from pfm_core.models.families.t5 import T5
from pfm_core.models.families.words import ELMO, GLOVE, NGRAM, NNLM, WORD2VEC
from pfm_core.models.families.xlnet import TRANSFORMER_XL, XLNET

_DECODERS = (QWEN3, LLAMA, GPT2, GPT1, MISTRAL, QWEN2, TRANSFORMER_XL)
_ENCODERS = (MODERNBERT, BERT, ROBERTA, SPANBERT, ALBERT, ELECTRA, DISTILBERT, XLM_ROBERTA, XLNET)
FAMILIES = {family.name: family for family in (*_DECODERS, *_ENCODERS, T5, BART, ELMO, NNLM, WORD2VEC, GLOVE, NGRAM)}

__all__ = ["FAMILIES", "Family"]
