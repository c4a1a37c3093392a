"""BERT and XLM-RoBERTa."""

from truestep.models.family import Family

FAMILIES: dict[str, Family] = {}
