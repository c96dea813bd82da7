"""The training workloads that every speed and memory figure is quoted on.

Models have the published architectures and random weights, so nothing is downloaded.
`build(name)` returns a module whose output is the loss, and one batch for it.
"""

from collections.abc import Callable

import torch
import transformers as hf
from variations import Variation, split

Batch = dict[str, torch.Tensor]
Workload = tuple[torch.nn.Module, Batch]
IGNORED_LABEL = -100


class WithLoss(torch.nn.Module):
    """A Hugging Face model reduced to its loss, as Trainer uses it."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        model.config.use_cache = False
        self.model = model

    def forward(self, **batch: torch.Tensor) -> torch.Tensor:
        return self.model(**batch).loss


class Denoiser(torch.nn.Module):
    """A diffusion UNet with its noise-prediction loss."""

    def __init__(self, unet: torch.nn.Module) -> None:
        super().__init__()
        self.unet = unet

    def forward(
        self, latents: torch.Tensor, timestep: torch.Tensor, text: torch.Tensor, noise: torch.Tensor
    ) -> torch.Tensor:
        predicted = self.unet(latents, timestep, text).sample
        return torch.nn.functional.mse_loss(predicted.float(), noise)


class Classifier(torch.nn.Module):
    """Scores ten classes from what `body` makes of the features, or from an LSTM's last output."""

    def __init__(self, body: torch.nn.Module, width: int) -> None:
        super().__init__()
        self.body, self.head = body, torch.nn.Linear(width, 10)

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        hidden = self.body(features)
        logits = self.head(hidden[0][:, -1] if isinstance(self.body, torch.nn.LSTM) else hidden)
        return torch.nn.functional.cross_entropy(logits, labels)


def causal_batch(v: Variation, vocabulary: int, rows: int, length: int) -> Batch:
    ids = torch.randint(3, vocabulary, (v.rows(rows), v.length(length)))
    return {"input_ids": ids, "labels": ids.clone()}


def padding_mask(v: Variation, rows: int, length: int) -> torch.Tensor:
    """Right padding with lengths spread evenly from an eighth of `length` to all of it."""
    rows, length = v.rows(rows), v.length(length)
    lengths = torch.linspace(length // 8 if v.is_padded else length, length, rows).long()[torch.randperm(rows)]
    return (torch.arange(length) < lengths[:, None]).long()


def masked_batch(v: Variation, vocabulary: int, rows: int, length: int) -> Batch:
    ids, mask = torch.randint(3, vocabulary, (v.rows(rows), v.length(length))), padding_mask(v, rows, length)
    scored = (torch.rand(ids.shape) < 0.15) & mask.bool()
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": ids.where(scored, IGNORED_LABEL)}


def translated_batch(v: Variation, rows: int, length: int, target_length: int) -> Batch:
    mask = padding_mask(v, rows, length)
    labels = torch.randint(3, 32128, (v.rows(rows), v.length(target_length)))
    labels = labels.where(padding_mask(v, rows, target_length).bool(), IGNORED_LABEL)
    return {"input_ids": torch.randint(3, 32128, mask.shape) * mask, "attention_mask": mask, "labels": labels}


def images(v: Variation, rows: int) -> Batch:
    return {"pixel_values": torch.randn(v.rows(rows), 3, 224, 224), "labels": torch.randint(0, 1000, (v.rows(rows),))}


def features(v: Variation, rows: int, *shape: int) -> Batch:
    return {"features": torch.randn(v.rows(rows), *shape), "labels": torch.randint(0, 10, (v.rows(rows),))}


def channels_last(model: torch.nn.Module) -> WithLoss:
    return WithLoss(model.to(memory_format=torch.channels_last))


WORKLOADS: dict[str, Callable[[Variation], Workload]] = {}


def workload(define: Callable[[Variation], Workload]) -> None:
    WORKLOADS[define.__name__] = define


def build(name: str) -> Workload:
    """Every call gives the same weights and batch."""
    base, variation = split(name)
    if base not in WORKLOADS:
        raise ValueError(f"'{base}' is not one of the workloads: {', '.join(WORKLOADS)}")
    torch.manual_seed(0)
    return WORKLOADS[base](variation)


# Those with a target on a GPU.


@workload
def bloom_560m(v: Variation) -> Workload:
    config = hf.BloomConfig(vocab_size=250880, hidden_size=1024, n_layer=24, n_head=16)
    return WithLoss(hf.BloomForCausalLM(config)), causal_batch(v, 250880, 6, 1024)


@workload
def gpt2(v: Variation) -> Workload:
    return WithLoss(hf.GPT2LMHeadModel(hf.GPT2Config())), causal_batch(v, 50257, 16, 1024)


@workload
def llama_2_layers(v: Variation) -> Workload:
    config = hf.LlamaConfig(num_hidden_layers=2)
    return WithLoss(hf.LlamaForCausalLM(config)), causal_batch(v, 32000, 2, 1024)


@workload
def bert_large_mlm(v: Variation) -> Workload:
    config = hf.BertConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
    batch = masked_batch(v, 30522, 32, 512)
    return WithLoss(hf.BertForMaskedLM(config)), batch


@workload
def bart_large_classify(v: Variation) -> Workload:
    config = hf.BartConfig(num_labels=2)
    mask = padding_mask(v, 16, 512)
    ids = torch.randint(3, 50265, mask.shape).where(mask.bool(), config.pad_token_id)
    ids[torch.arange(len(ids)), mask.sum(1) - 1] = config.eos_token_id
    batch = {"input_ids": ids, "attention_mask": mask, "labels": torch.randint(0, 2, (len(ids),))}
    return WithLoss(hf.BartForSequenceClassification(config)), batch


@workload
def t5_base_seq2seq(v: Variation) -> Workload:
    config = hf.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12, decoder_start_token_id=0)
    batch = translated_batch(v, 16, 512, 128)
    return WithLoss(hf.T5ForConditionalGeneration(config)), batch


@workload
def vit_base(v: Variation) -> Workload:
    return WithLoss(hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000))), images(v, 128)


@workload
def resnet_50(v: Variation) -> Workload:
    return channels_last(hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))), images(v, 128)


@workload
def sd_unet(v: Variation) -> Workload:
    from diffusers import UNet2DConditionModel

    rows = v.rows(8)
    batch = {
        "latents": torch.randn(rows, 4, 64, 64),
        "timestep": torch.randint(0, 1000, (rows,)),
        "text": torch.randn(rows, 77, 768),
        "noise": torch.randn(rows, 4, 64, 64),
    }
    return Denoiser(UNet2DConditionModel(sample_size=64, cross_attention_dim=768)), batch


# Architectures that no tuning on a GPU has looked at.


@workload
def albert_large_mlm(v: Variation) -> Workload:
    config = hf.AlbertConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
    return WithLoss(hf.AlbertForMaskedLM(config)), masked_batch(v, 30000, 32, 384)


@workload
def olmo2_1b(v: Variation) -> Workload:
    sizes = dict(hidden_size=2048, num_hidden_layers=16, num_attention_heads=16, intermediate_size=8192)
    return WithLoss(hf.Olmo2ForCausalLM(hf.Olmo2Config(vocab_size=100352, **sizes))), causal_batch(v, 100352, 2, 2048)


# Others without a target.


@workload
def pythia_410m(v: Variation) -> Workload:
    sizes = dict(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
    return WithLoss(hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(vocab_size=50304, **sizes))), causal_batch(v, 50304, 8, 1024)


@workload
def opt_350m(v: Variation) -> Workload:
    sizes = dict(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, ffn_dim=4096, word_embed_proj_dim=512)
    return WithLoss(hf.OPTForCausalLM(hf.OPTConfig(**sizes, do_layer_norm_before=False))), causal_batch(
        v, 50272, 8, 1024
    )


@workload
def swin_tiny(v: Variation) -> Workload:
    return WithLoss(hf.SwinForImageClassification(hf.SwinConfig(num_labels=1000))), images(v, 128)


@workload
def convnext_tiny(v: Variation) -> Workload:
    return channels_last(hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=1000))), images(v, 128)


# Those for a CPU.


@workload
def distilgpt2(v: Variation) -> Workload:
    return WithLoss(hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=6))), causal_batch(v, 50257, 8, 128)


@workload
def resnet_18(v: Variation) -> Workload:
    config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000)
    return channels_last(hf.ResNetForImageClassification(config)), images(v, 16)


@workload
def bert_small_mlm(v: Variation) -> Workload:
    config = hf.BertConfig(hidden_size=512, num_hidden_layers=4, num_attention_heads=8, intermediate_size=2048)
    return WithLoss(hf.BertForMaskedLM(config)), masked_batch(v, 30522, 8, 128)


@workload
def t5_small_seq2seq(v: Variation) -> Workload:
    model = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0))
    return WithLoss(model), translated_batch(v, 4, 128, 32)


@workload
def vit_tiny(v: Variation) -> Workload:
    config = hf.ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768, num_labels=1000)
    return WithLoss(hf.ViTForImageClassification(config)), images(v, 8)


@workload
def mobilenet_v2(v: Variation) -> Workload:
    return channels_last(hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000))), images(v, 8)


@workload
def mlp(v: Variation) -> Workload:
    nn = torch.nn
    body = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 256), nn.ReLU())
    return Classifier(body, 256), features(v, 64, 784)


@workload
def lstm(v: Variation) -> Workload:
    return Classifier(torch.nn.LSTM(128, 256, 2, batch_first=True), 256), features(v, 32, v.length(64), 128)


@workload
def tiny(v: Variation) -> Workload:
    """For trying the scripts out."""
    sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    return WithLoss(hf.BertForMaskedLM(hf.BertConfig(vocab_size=100, **sizes))), masked_batch(v, 100, 8, 32)
