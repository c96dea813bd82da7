"""Times on onnxruntime what `headwater optimize` and `headwater grad` write, against the model that they read.

The architectures are the zoo's, with realistic widths. Those whose layers are all alike have few of them. Each line is
one export: the median ratios of CPU time in alternating runs on one thread, with onnxruntime's own optimizations on.
"""

import argparse
import json
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
import onnxruntime as ort

ROOT = pathlib.Path(__file__).resolve().parents[2]
NAMES = ["bloom", "bloom_shifted", "gpt2", "llama", "bert_mlm", "bart_classify", "t5", "vit", "resnet", "sd_unet"]
# The exporter fails on LayerDrop, and on BatchNorm in training mode.
ONLY_TORCHSCRIPT = {"bart_classify", "resnet", "shallow_resnet"}
EXPORTERS = ["torchscript", "dynamo"]
MAX_OPTIMIZED, MAX_GRAD = 1.03, 3.5
WIDTH, INNER, HEADS, LAYERS, VOCABULARY = 512, 2048, 8, 2, 8192


def write_model(name: str, exporter: str, folder: pathlib.Path) -> None:
    sys.path.append(str(ROOT / "test" / "acceptance"))
    import export_zoo as zoo
    import torch
    import transformers as hf

    tokens = zoo.TOKENS | dict(vocab_size=VOCABULARY)
    stack = dict(hidden_size=WIDTH, num_hidden_layers=LAYERS, num_attention_heads=HEADS)
    wide = stack | dict(intermediate_size=INNER)

    def images(size: int) -> Callable[[zoo.Sizes], zoo.Batch]:
        return lambda sizes: zoo.images(sizes) | {"pixel_values": torch.randn(sizes.batch, 3, size, size)}

    def latents(sizes: zoo.Sizes) -> zoo.Batch:
        x, noise = torch.randn(2, sizes.batch, 4, 16, 16)
        return zoo.noised_latents(sizes) | {"latents": x, "text": torch.randn(*sizes[:2], WIDTH), "noise": noise}

    def bloom() -> hf.PreTrainedModel:
        return hf.BloomForCausalLM(hf.BloomConfig(**tokens, **stack))

    def gpt2() -> hf.PreTrainedModel:
        return hf.GPT2LMHeadModel(hf.GPT2Config(**tokens, **stack, embd_pdrop=0, attn_pdrop=0, resid_pdrop=0))

    def llama() -> hf.PreTrainedModel:
        return hf.LlamaForCausalLM(hf.LlamaConfig(**tokens, **wide, num_key_value_heads=2))

    def bert() -> hf.PreTrainedModel:
        return hf.BertForMaskedLM(hf.BertConfig(**tokens, **wide, **zoo.NO_DROPOUT))

    def bart() -> hf.PreTrainedModel:
        half = dict(layers=LAYERS // 2, attention_heads=HEADS, ffn_dim=INNER)
        both = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in half.items()}
        config = hf.BartConfig(**tokens, **both, d_model=WIDTH, dropout=0.0, num_labels=zoo.CLASSES)
        return hf.BartForSequenceClassification(config)

    def t5() -> hf.PreTrainedModel:
        sizes = dict(d_model=WIDTH, num_layers=LAYERS // 2, num_heads=HEADS, d_ff=INNER)
        config = hf.T5Config(**tokens, **sizes, dropout_rate=0.0, decoder_start_token_id=zoo.PAD)
        return hf.T5ForConditionalGeneration(config)

    def vit() -> hf.PreTrainedModel:
        return hf.ViTForImageClassification(hf.ViTConfig(**wide, image_size=160, num_labels=zoo.CLASSES))

    def resnet(**sizes: list[int]) -> hf.PreTrainedModel:
        return hf.ResNetForImageClassification(hf.ResNetConfig(**sizes, num_labels=zoo.CLASSES))

    def unet() -> torch.nn.Module:
        from diffusers import UNet2DConditionModel

        down, up = ("CrossAttnDownBlock2D", "DownBlock2D"), ("UpBlock2D", "CrossAttnUpBlock2D")
        sizes = dict(block_out_channels=(128, 256), attention_head_dim=4, cross_attention_dim=WIDTH)
        return UNet2DConditionModel(down_block_types=down, up_block_types=up, layers_per_block=1, **sizes)

    cases: dict[str, Callable[[], zoo.Case]] = {
        "bloom": lambda: zoo.with_loss(bloom(), zoo.causal_text),
        "bloom_shifted": lambda: (zoo.ShiftedLogitsLoss(bloom(), list(zoo.causal_text(zoo.TRACED))), zoo.causal_text),
        "gpt2": lambda: zoo.with_loss(gpt2(), zoo.causal_text),
        "llama": lambda: zoo.with_loss(llama(), zoo.causal_text),
        "bert_mlm": lambda: zoo.with_loss(bert(), zoo.masked_text),
        "bart_classify": lambda: zoo.with_loss(bart(), zoo.classified_text),
        "t5": lambda: zoo.with_loss(t5(), zoo.translated_text),
        "vit": lambda: zoo.with_loss(vit(), images(160)),
        "resnet": lambda: zoo.with_loss(resnet(), images(224)),
        "shallow_resnet": lambda: zoo.with_loss(resnet(hidden_sizes=[256, 512, 1024], depths=[2, 2, 1]), images(128)),
        "sd_unet": lambda: (zoo.Denoiser(unet()), latents),
    }
    torch.manual_seed(0)
    model, make_batch = cases[name]()
    zoo.randomize(model.train())
    batch = make_batch(zoo.Sizes(batch=3, sequence=128, target=64))
    folder.mkdir(parents=True, exist_ok=True)
    zoo.export(model, make_batch(zoo.TRACED), batch, exporter, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **{key: tensor.numpy() for key, tensor in batch.items()})


def open_session(path: pathlib.Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def measure(folder: pathlib.Path, rounds: int, rows: int) -> dict[str, float]:
    for command in ("optimize", "grad"):
        program = pathlib.Path(os.environ.get("HEADWATER_BIN", ROOT / "build" / "bin"), "headwater")
        line = [program, command, folder / "model.onnx", "-o", folder / f"{command}.onnx"]
        subprocess.run(line, check=True, capture_output=True)
    inputs = {
        name: np.resize(array, (rows, *array.shape[1:])) for name, array in np.load(folder / "inputs.npz").items()
    }
    sessions = {name: open_session(folder / f"{name}.onnx") for name in ("model", "optimize", "grad")}

    def run(name: str) -> float:
        start = time.thread_time()
        sessions[name].run(None, inputs)
        return time.thread_time() - start

    def compare(name: str, count: int) -> float:
        """Each run is set against the model's just before and after it."""
        times = np.array([run(name if turn % 2 else "model") for turn in range(2 * count + 1)])
        return round(float(np.median(2 * times[1::2] / (times[:-1:2] + times[2::2]))), 3)

    for name in 2 * list(sessions):  # A session allocates in its first two runs.
        run(name)
    # The gradient takes longest, and its limit needs less precision.
    ratios = {"optimize": compare("optimize", rounds), "grad": compare("grad", max(rounds // 5, 1))}
    return {"forward_ms": round(1000 * run("model"))} | ratios


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=pathlib.Path, help="where the exports are kept between runs")
    parser.add_argument("names", nargs="*", choices=[*NAMES, "shallow_resnet"], help="by default, the zoo's")
    parser.add_argument("--exporter", action="append", choices=EXPORTERS, help="repeatable; by default, both")
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--batch-size", type=int, default=3, help="a larger batch repeats the same 3 rows")
    args = parser.parse_args()

    misses = 0
    for exporter in args.exporter or EXPORTERS:
        for name in args.names or NAMES:
            if exporter == "dynamo" and name in ONLY_TORCHSCRIPT:
                continue
            folder = args.dir / f"{name}-{exporter}"
            if not (folder / "inputs.npz").exists():
                write_model(name, exporter, folder)
            result = measure(folder, args.rounds, args.batch_size)
            print(json.dumps({"model": folder.name} | result), flush=True)
            misses += result["optimize"] > MAX_OPTIMIZED or result["grad"] > MAX_GRAD
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
