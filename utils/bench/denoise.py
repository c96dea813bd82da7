"""Times the denoising of one image by a UNet with random weights, beside torch.compile, and prints a JSON line.

Each step runs the UNet on the latents twice over, for classifier-free guidance, and takes a step of DDIM. The weights
stay on the device, in fp16.
"""

import argparse
import ctypes
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import publish
import torch
from diffusers import DDIMScheduler, UNet2DConditionModel

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools" / "python"))
from headwater.torch import Module

STEPS, ROUNDS, GUIDANCE, TOLERANCE = 30, 3, 5.0, 0.02
SDXL: dict[str, Any] = dict(
    sample_size=128,
    down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    block_out_channels=(320, 640, 1280),
    transformer_layers_per_block=(1, 2, 10),
    attention_head_dim=(5, 10, 20),
    cross_attention_dim=2048,
    use_linear_projection=True,
    addition_embed_type="text_time",
    addition_time_embed_dim=256,
    projection_class_embeddings_input_dim=6 * 256 + 1280,
)
TINY = SDXL | dict(
    sample_size=8,
    down_block_types=("DownBlock2D", "DownBlock2D"),
    up_block_types=("UpBlock2D", "UpBlock2D"),
    block_out_channels=(32, 32),
    layers_per_block=1,
    transformer_layers_per_block=1,
    attention_head_dim=2,
)
UNETS = {"sdxl": SDXL, "tiny": TINY}


class Guided(torch.nn.Module):
    """Predicts the noise in one image's latents, for a fixed prompt."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.unet = UNet2DConditionModel(**config)
        self.register_buffer("text", torch.randn(2, 77, config["cross_attention_dim"]))
        self.register_buffer("pooled_text", torch.randn(2, 1280))
        self.register_buffer("sizes", torch.tensor([[1024.0, 1024, 0, 0, 1024, 1024]] * 2))

    def forward(self, latents: torch.Tensor, timestep: torch.Tensor) -> torch.Tensor:
        extras = {"text_embeds": self.pooled_text, "time_ids": self.sizes}
        both = self.unet(torch.cat([latents, latents]), timestep, self.text, added_cond_kwargs=extras).sample
        return torch.lerp(both[:1], both[1:], GUIDANCE)


def time_denoising(predict: torch.nn.Module, latents: torch.Tensor) -> float:
    scheduler = DDIMScheduler()
    scheduler.set_timesteps(STEPS)
    on_device = scheduler.timesteps.to(latents.device)
    if latents.is_cuda:
        # What Headwater has told the cache to keep must not take room from the other side.
        ctypes.CDLL("libcuda.so.1").cuCtxResetPersistingL2Cache()
    start = time.perf_counter()
    for timestep, tensor in zip(scheduler.timesteps, on_device):
        torch.compiler.cudagraph_mark_step_begin()
        latents = scheduler.step(predict(latents, tensor.clone()), timestep, latents).prev_sample
    latents.cpu()
    return time.perf_counter() - start


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("unet", nargs="?", choices=UNETS, default="sdxl", help="sdxl's image is 1024x1024")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--publish", action="store_true", help="merge the result into docs/benchmarks.md")
    args = parser.parse_args()

    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    config = UNETS[args.unet]
    with torch.device(args.device):
        model, twin = (Guided(config).half().eval() for _ in range(2))
        latents = torch.randn(1, 4, config["sample_size"], config["sample_size"], dtype=torch.float16)
        timestep = torch.tensor(500)
    # PyTorch is fastest with the channels last, and Headwater takes weights as they come.
    twin.load_state_dict(model.state_dict())
    sides = [
        Module(model, strict=True),
        torch.compile(twin.to(memory_format=torch.channels_last), mode="reduce-overhead"),
    ]

    ours, theirs = (side(latents, timestep).float() for side in sides)
    difference = ((ours - theirs).norm() / theirs.norm()).item()
    if not difference <= TOLERANCE:
        sys.exit(f"error: the two predictions differ by {difference:.1%}")
    times = [[time_denoising(side, latents) for side in sides] for _ in range(ROUNDS + 1)]
    our_s, their_s = (statistics.median(side) for side in zip(*times[1:]))
    row = dict(workload=args.unet, check="denoising", headwater_s=round(our_s, 3), pytorch_s=round(their_s, 3))
    row |= dict(speed_up=round(their_s / our_s, 2), difference=difference)
    print(json.dumps(row))
    if args.publish:
        publish.merge([row])


if __name__ == "__main__":
    main()
