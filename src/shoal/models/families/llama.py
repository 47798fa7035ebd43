"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2 and TinyLlama."""

from shoal.models.decoder import Decoder


class Llama(Decoder):
    model_types = ("llama",)
    gguf_architecture = "llama"
    gguf_interleaved = True
    defaults = {"max_position_embeddings": 2048}
