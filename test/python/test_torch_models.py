"""Real architectures through Module, the Trainers and Lightning, against the stock classes."""

import copy
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import architectures
import export_zoo as zoo
import pytest
import torch
import transformers as hf
from torch_models import assert_agrees, assert_close, move, regressor, rows

import headwater.transformers as ours
from headwater.torch import FallbackWarning, Module, TrainStep, Unsupported

pytestmark = pytest.mark.usefixtures("package", "strict")
sweep = pytest.mark.sweep
# In float32, PyTorch's own gradients of this MobileNet are a hundredth away from those in float64.
MODELS = {name: make for name, make in (zoo.ZOO | architectures.ZOO).items() if name != "mobilenet"}
BENCHMARKED = ["bloom", "gpt2", "llama", "bert_mlm", "bart_classify", "t5", "vit", "resnet"]


def build(name, device):
    if name == "sd_unet":
        pytest.importorskip("diffusers")
    torch.manual_seed(0)
    model, make_batch = MODELS[name]()
    zoo.randomize(model)
    return model.to(device).train(), make_batch


@sweep
@pytest.mark.parametrize("name", MODELS)
def test_gradients_at_other_sizes(name, torch_device):
    eager, make_batch = build(name, torch_device)
    compiled = Module(copy.deepcopy(eager))
    for sizes in zoo.TRACED, zoo.CHECKED:
        assert_agrees(compiled, eager, *move(make_batch(sizes), torch_device).values())


@pytest.mark.parametrize("dtype, tolerance", [(torch.bfloat16, 0.03), (torch.float16, 0.004)], ids=["bf16", "fp16"])
@pytest.mark.parametrize("name", ["bloom", pytest.param("llama", marks=sweep), pytest.param("sd_unet", marks=sweep)])
def test_weights_in_half_precision(name, dtype, tolerance, device):
    """On a GPU their attention is the library's, although no precision is asked for."""
    place = "cuda" if device == "cuda" else "cpu"
    model, make_batch = build(name, place)
    exact = copy.deepcopy(model.to(dtype)).float()
    batch = [t.to(place, dtype if t.is_floating_point() else None) for t in make_batch(zoo.CHECKED).values()]
    Module(model, device=device)(*batch).backward()
    exact(*(t.float() if t.is_floating_point() else t for t in batch)).backward()
    actual, expected = (torch.cat([weight.grad.flatten() for weight in m.parameters()]) for m in (model, exact))
    assert (actual - expected).norm() <= tolerance * expected.norm()


@sweep
def test_another_process_finds_the_capture():
    script = """import transformers as hf
from headwater.torch._fingerprint import Fingerprint
model = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=12, vocab_size=9))
print(Fingerprint(model, model, {}).digest)"""
    environment = os.environ | {"PYTHONPATH": str(Path(ours.__file__).parents[1])}
    command = [sys.executable, "-c", script]
    assert len({subprocess.check_output(command, env=environment | {"PYTHONHASHSEED": seed}) for seed in "12"}) == 1


@sweep
def test_a_unet_follows_pytorch(torch_device):
    eager, make_batch = build("sd_unet", torch_device)
    model = copy.deepcopy(eager)
    step, optimizer = (
        TrainStep(model, torch.optim.AdamW(model.parameters(), 1e-4)),
        torch.optim.AdamW(eager.parameters(), 1e-4),
    )
    for _ in range(20):
        batch = move(make_batch(zoo.CHECKED), torch_device).values()
        optimizer.zero_grad()
        (loss := eager(*batch)).backward()
        optimizer.step()
        assert step(*batch).item() == pytest.approx(loss.item(), abs=1e-4)


class Job:
    """Fine-tunes copies of one model on batches of changing shapes. An item of the data set is a whole batch."""

    def __init__(self, name, device):
        wrapper, make_batch = build(name, "cpu")
        self.model, self.device = wrapper.model, device
        self.data = [make_batch(zoo.Sizes(2 + index % 2, 7 + index % 5, 4 + index % 3)) for index in range(11)]

    def make(self, library, folder="out", kind="", model=None, trainer=None, settings=(), **options):
        defaults = dict(max_steps=20, per_device_train_batch_size=1, per_device_eval_batch_size=1, logging_steps=1)
        defaults |= dict(learning_rate=1e-3, weight_decay=0.1, warmup_steps=3, remove_unused_columns=False)
        defaults |= dict(use_cpu=self.device == "cpu", disable_tqdm=True, save_strategy="no", report_to=[])
        arguments = getattr(library, f"{kind}TrainingArguments")(folder, **defaults | dict(settings))
        model = None if "model_init" in options else copy.deepcopy(model or self.model)
        trainer = trainer or getattr(library, f"{kind}Trainer")
        return trainer(model, arguments, lambda items: dict(items[0]), self.data, self.data[:2], **options)

    def compare(self, tolerance=1e-4, **options):
        actual, expected = (train(self.make(library, **options)) for library in (ours, hf))
        assert actual == pytest.approx(expected, abs=tolerance)


def train(trainer, **options):
    trainer.train(**options)
    records = trainer.state.log_history
    return {(r["step"], key): r[key] for r in records for key in ("loss", "eval_loss", "learning_rate") if key in r}


@sweep
@pytest.mark.parametrize("name", BENCHMARKED)
def test_twenty_steps_follow_the_stock_trainer(name, torch_device):
    Job(name, torch_device).compare()


def test_checkpoints_resume_in_both_directions(torch_device):
    job = Job("gpt2", torch_device)
    job.model.transformer.h = job.model.transformer.h[:1]
    settings = dict(max_steps=8, gradient_accumulation_steps=2, save_strategy="steps", save_steps=4)
    settings |= dict(eval_strategy="steps", eval_steps=2, optim="adamw_torch_fused")
    expected = train(job.make(hf, "stock", settings=settings))
    actual = train(job.make(ours, "ours", settings=settings | dict(optim="adamw_ort_fused")))
    assert actual == pytest.approx(expected, abs=1e-4)
    for library, source in (hf, "ours"), (ours, "stock"):
        resumed = train(job.make(library, settings=settings), resume_from_checkpoint=f"{source}/checkpoint-4")
        assert resumed == pytest.approx(expected, abs=1e-4)


@sweep
def test_bfloat16(torch_device):
    Job("llama", torch_device).compare(0.05, settings=dict(bf16=True))


@sweep
@pytest.mark.parametrize(
    ("scale", "last_scale", "optim"),
    [(2.0**8, 2.0**8, "adamw_torch"), (2.0**60, 2.0**40, "adamw_torch"), (2.0**60, 2.0**40, "adamw_torch_fused")],
    ids=["fits", "overflows", "overflows-fused"],
)
def test_float16_shares_its_scale_and_its_skipped_steps(scale, last_scale, optim, torch_device):
    job, runs = Job("llama", torch_device), []
    for library in ours, hf:
        trainer = job.make(library, settings=dict(fp16=True, optim=optim, save_strategy="epoch"))
        # Accelerate does this only on a GPU.
        trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler(torch_device, scale)
        runs.append(train(trainer))
        assert torch.load("out/checkpoint-20/scaler.pt")["scale"] == last_scale
        runs[-1]["schedule"] = trainer.lr_scheduler.last_epoch
    assert runs[0] == pytest.approx(runs[1], abs=0.05)


@sweep
def test_adapters_with_gradient_checkpointing(torch_device):
    import peft

    job = Job("llama", torch_device)
    model = peft.get_peft_model(job.model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    job.compare(model=model, settings=dict(learning_rate=0.02, gradient_checkpointing=True))


@sweep
def test_a_loss_of_the_users_own(torch_device):
    def halved(base):
        class Halved(base):
            def compute_loss(self, *args, **kwargs):
                return super().compute_loss(*args, **kwargs) / (2 + self.state.global_step)

        return Halved

    job = Job("bert_mlm", torch_device)
    actual, expected = (train(job.make(library, trainer=halved(library.Trainer))) for library in (ours, hf))
    assert actual == pytest.approx(expected, abs=1e-4)


def test_the_stock_loop_says_that_it_keeps_no_budget(monkeypatch):
    job, settings = Job("gpt2", "cpu"), dict(max_steps=1, label_smoothing_factor=0.1, headwater_memory_budget="1kB")
    with pytest.raises(Unsupported, match="headwater_memory_budget"):
        job.make(ours, settings=settings).train()
    monkeypatch.delenv("HEADWATER_STRICT")
    with warnings.catch_warnings(), pytest.raises(FallbackWarning, match="the budget is ignored"):
        warnings.simplefilter("error", FallbackWarning)
        job.make(ours, settings=settings).train()


class Zeroing(hf.TrainerCallback):
    def on_step_end(self, args, state, control, model, **others):
        model.get_output_embeddings().weight.data.zero_()


class Watching(hf.TrainerCallback):
    def on_optimizer_step(self, args, state, control, model, **others):
        assert model.get_output_embeddings().weight.grad is not None


@sweep
@pytest.mark.parametrize("callback", [Zeroing, Watching])
def test_callbacks_reach_weights_and_gradients(callback, torch_device):
    Job("llama", torch_device).compare(0.01, settings=dict(bf16=True, max_steps=3), callbacks=[callback()])


@sweep
def test_clipping_counts_the_gradients_that_no_optimizer_takes(torch_device):
    job, runs = Job("llama", torch_device), []
    for library in ours, hf:
        trainer = job.make(library, settings=dict(max_steps=6, max_grad_norm=0.1))
        trainer.optimizer = torch.optim.SGD(trainer.model.get_output_embeddings().parameters(), 10)
        runs.append(train(trainer))
    assert runs[0] == pytest.approx(runs[1], abs=1e-4)


@sweep
def test_generation_and_a_new_model_for_each_trial(torch_device):
    job, settings = Job("t5", torch_device), dict(max_steps=3, predict_with_generate=True, generation_max_length=5)
    results = []
    for library in ours, hf:
        trainer = job.make(library, kind="Seq2Seq", settings=settings, model_init=lambda: copy.deepcopy(job.model))
        losses = [trainer.train().training_loss]
        trainer.args.learning_rate = 0.01
        results.append(([*losses, trainer.train().training_loss], trainer.predict(job.data[:1]).predictions.tolist()))
    assert results[0][0] == pytest.approx(results[1][0], abs=1e-4)
    assert results[0][1] == results[1][1]


@sweep
def test_a_search_finds_what_the_stock_one_does(torch_device, monkeypatch):
    # The study is in memory, and conda's SQLite cannot load once PyTorch has brought in an older libstdc++.
    monkeypatch.setitem(sys.modules, "sqlite3", mock.Mock())
    optuna = pytest.importorskip("optuna")

    def space(trial):
        rate, batches = trial.suggest_float("rate", 1e-4, 1e-2), trial.suggest_int("batches", 1, 2)
        return dict(learning_rate=rate, gradient_accumulation_steps=batches)

    job = Job("gpt2", torch_device)
    found, expected = (
        job.make(
            library, settings=dict(max_steps=4), model_init=lambda: copy.deepcopy(job.model)
        ).hyperparameter_search(space, n_trials=3, sampler=optuna.samplers.RandomSampler(0))
        for library in (ours, hf)
    )
    assert found.hyperparameters == expected.hyperparameters
    assert found.objective == pytest.approx(expected.objective, abs=1e-4)


@sweep
def test_the_lightning_callback(torch_device):
    import lightning

    from headwater.lightning import Callback

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.nodes = regressor(), set()

        def training_step(self, batch):
            loss = self.net(**batch)
            self.nodes.add(loss.grad_fn.name())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    tasks = Task(), Task()
    for task, callbacks in zip(tasks, ([Callback()], [])):
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = lightning.Trainer(accelerator=torch_device, devices=1, max_epochs=2, callbacks=callbacks, **quiet)
        trainer.fit(task, torch.utils.data.DataLoader([rows(4, seed) for seed in range(3)], batch_size=None))
    assert tasks[0].nodes == {"HeadwaterFunctionBackward"}
    assert "forward" not in vars(tasks[0].net)
    assert_close(tasks[0].state_dict(), tasks[1].state_dict())


@sweep
def test_a_forward_pass_that_reads_lightnings_counters_runs_in_pytorch():
    import lightning

    class Annealed(lightning.LightningModule):
        def forward(self, x):
            return x * self.current_epoch

    with pytest.raises(Unsupported, match="uses its trainer"):
        Module(Annealed(), strict=True)(torch.ones(2))
