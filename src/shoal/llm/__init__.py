"""Language models: `load` compiles one, and its `Model` computes logits, generates text and chats."""

from shoal.llm.loading import load
from shoal.llm.model import Model
from shoal.llm.request import Usage

__all__ = ["Model", "Usage", "load"]
