"""Phi-3 and Phi-4: Llama with one matrix for Q, K and V, one for the MLP's gate and up, and LongRoPE."""

from collections.abc import Callable, Sequence

from shoal import ops
from shoal.ir import Value
from shoal.models import rope_config
from shoal.models.config import Config
from shoal.models.decoder import Decoder
from shoal.models.params import Params


class Phi3(Decoder):
    model_types = ("phi3",)
    gguf_architecture = "phi3"
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    hf_names = {**Decoder.hf_names, "attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.ignore("lm_head_bias", "interpolate_factor", "full_attn_mod")
        self.windows = self.read_windows(config, [True] * self.num_hidden_layers)

    def read_rope(self, config: Config) -> rope_config.ScaledRope:
        return rope_config.read(config, self.head_dim, partial=True)

    def qkv(self, w: Params, layer: int) -> Callable[[Value], Sequence[Value]]:
        q_size, k_size, _ = self.qkv_sizes
        project = w.linear("attn_qkv", self.hidden_size, sum(self.qkv_sizes))
        return lambda x: ops.split(project(x), [q_size, q_size + k_size], -1)

    def mlp(self, w: Params, layer: int) -> Callable[[Value], Value]:
        gate_up = w.linear("ffn_up", self.hidden_size, 2 * self.intermediate_size)
        down = w.linear("ffn_down", self.intermediate_size, self.hidden_size)

        def swiglu(x: Value) -> Value:
            gate, up = ops.split(gate_up(x), 2, -1)
            return down(ops.silu(gate) * up)

        return swiglu
