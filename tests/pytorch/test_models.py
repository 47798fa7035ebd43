"""Whole `nn.Module`s compiled with Shoal must match PyTorch's eager mode, in inference and in training."""

import pytest
import torch
import transformers
from eager_comparison import assert_agree, check_against_eager, compiled, run_with_gradients
from torch import nn


def tokens(*shape):
    return torch.randint(1, 50, shape)


def test_a_cnn_trains_and_keeps_its_running_statistics():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(8, 5),
    )
    check_against_eager(model, *([torch.randn(4, 3, 8, 8)] for _ in range(2)))
    with torch.no_grad():
        check_against_eager(
            model.eval(),
            *([torch.randn(n, 3, size, size + 3)] for n, size in [(2, 8), (5, 13)]),
            dynamic=True,
        )


class Branching(nn.Module):
    """A CNN that returns one of its saved activations. With `fallback`, PyTorch's `lgamma` reads another."""

    def __init__(self, fallback):
        super().__init__()
        self.first, self.second, self.fallback = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), fallback

    def forward(self, x):
        y = self.first(x).tanh()
        z = self.second(y).sigmoid()
        return y, self.second(z.lgamma() if self.fallback else z).relu().flatten(1)


def test_activations_are_saved_once_with_their_channels_last():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y, _ = compiled(Branching(fallback=False))(torch.randn(2, 3, 11, 12))
    assert y.is_contiguous()
    activations = {(x.data_ptr(), x.shape) for x in saved if len(x) == 2}
    assert sorted(shape for _, shape in activations) == [(2, 3, 11, 12), (2, 5, 6, 8), (2, 7, 8, 8), y.shape]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fallback", [False, True])
@pytest.mark.filterwarnings("ignore:Shoal lacks")
def test_saved_activations_give_the_right_gradients_with_and_without_fallbacks(
    fallback, dynamic, reference_device
):
    model, x = Branching(fallback), torch.randn(2, 3, 11, 12, requires_grad=True)
    for each in (x, x.to(memory_format=torch.channels_last)):
        assert_agree(
            run_with_gradients(compiled(model, dynamic=dynamic), [each], model),
            run_with_gradients(model, [each], model),
        )


def test_pytorchs_transformer_layer_trains_with_dropout_and_infers(reference_device):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    x, padding = torch.randn(2, 6, 16), torch.arange(6) > torch.tensor([[3], [5]])
    check_against_eager(layer, [x, None, padding])
    with torch.no_grad():
        check_against_eager(layer.eval(), [x, None, padding])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTMCell(4, 8), nn.GRUCell(8, 8)

    def forward(self, steps):
        state = hidden = None
        for x in steps:
            state = self.lstm(x, state)
            hidden = self.gru(state[0], hidden)
        return hidden


@torch.no_grad()
def test_recurrent_cells(reference_device):
    check_against_eager(Recurrent(), [torch.randn(2, 3, 4)])


def test_an_lstm_trains_where_torchdynamo_may_trace_it(reference_device):
    with torch._dynamo.config.patch(allow_rnn=True):
        check_against_eager(nn.LSTM(3, 4), [torch.randn(2, 2, 3)])
    assert torch.backends.mkldnn.enabled


SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}


@torch.no_grad()
def test_bert_with_padding():
    model = transformers.BertModel(transformers.BertConfig(**SIZES)).eval()
    check_against_eager(model, [ids := tokens(3, 7), (ids > 9).long()])


def test_llama_trains(reference_device):
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=1, use_cache=False)
    check_against_eager(transformers.LlamaForCausalLM(config), [tokens(2, 5)])
