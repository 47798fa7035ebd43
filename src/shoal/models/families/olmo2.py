"""OLMo 2: Llama with its norms after attention and the MLP, and norms over all heads' queries and keys."""

from collections.abc import Callable, Sequence

from shoal.ir import Value
from shoal.models.config import Config
from shoal.models.decoder import Decoder
from shoal.models.params import Params
from shoal.nn.cache import Cache


class Olmo2(Decoder):
    model_types = ("olmo2",)
    gguf_architecture = "olmo2"
    defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    hf_names = {
        **Decoder.hf_names,
        "post_attention_norm": "post_attention_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require({"sliding_window": 0})  # OLMo 3 has windows, and shares this GGUF architecture

    def mix_tokens(self, w: Params, layer: int, x: Value, cache: Cache) -> Value:
        y = self.attention(w, layer, cache)(x)
        return x + w.rms_norm("post_attention_norm", self.hidden_size)(y)

    def feed_forward(self, w: Params, layer: int, x: Value) -> Value:
        y = self.mlp(w, layer)(x)
        return x + w.rms_norm("post_ffw_norm", self.hidden_size)(y)

    def qkv(self, w: Params, layer: int) -> Callable[[Value], Sequence[Value]]:
        project = super().qkv(w, layer)
        q_norm, k_norm = (w.rms_norm(f"attn_{x}_norm", size) for x, size in zip("qk", self.qkv_sizes))

        def project_and_normalize(x: Value) -> list[Value]:
            q, k, v = project(x)
            return [q_norm(q), k_norm(k), v]

        return project_and_normalize
