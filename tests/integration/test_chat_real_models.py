"""The chat task with SmolLM2 and SmolVLM on real data, against plain transformers and peft loops."""

import peft
import pytest
import torch
import transformers

import ds_train
from data_tools.reader import Dataset
from ds_train.data.loader import step_jobs
from ds_train.data.mixture import Mixture
from ds_train.distributed.ranks import Ranks
from ds_train.modeling.first_weights import first_model
from ds_train.modeling.hub import pretrained_weights
from ds_train.recipe.loading import load_recipe
from ds_train.recipe.registry import engine_type
from ds_train.run.folder import Run
from tests.support.helpers import command, curve
from tests.support.many_runs import train

pytestmark = pytest.mark.full

LANGUAGE, VISION = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
COMMON = ["precision=fp32", "data.workers=0", "eval.every=0", "eval.previews=1", "generation.max_tokens=4"]
COMMON += ["train.global_batch=2", "train.micro_batch=1", "log.tensorboard=false"]


def packed(file, out, rows):
    out.with_suffix(".jsonl").write_text("".join(file.read_text().splitlines(keepends=True)[:rows]))
    command("ds-shard", "pack", "chat", out.with_suffix(".jsonl"), out)
    return out


@pytest.fixture(scope="module")
def gsm8k(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gsm8k")
    counts = {"train": 1000, "test": 8}
    return [
        packed(shared / f"data/chat/gsm8k-{split}.jsonl", folder / split, counts[split]) for split in counts
    ]


def plain_loss(model, tokenizer, samples):
    """The mean loss of the answers and their ends, one unpacked conversation at a time."""
    total = count = 0
    for sample in samples:
        messages = sample.fields["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor([tokenizer.apply_chat_template(messages)["input_ids"][:-1]])[:, :256]
        labels = tokens.clone()
        labels[:, : len(prompt)] = -100
        targets = tokens.shape[1] - len(prompt)
        total, count = total + model(tokens, labels=labels).loss * targets, count + targets
    return total / count


@pytest.mark.parametrize("method", ["full", "lora"])
def test_ten_steps_match_a_plain_loop_and_the_export_has_the_trained_logits(gsm8k, tmp_path, method):
    keys = [*COMMON, "train.steps=10", "max_length=256", "optim.schedule=constant", "optim.warmup=0"]
    data = [f"data.train={gsm8k[0]}", f"data.val={gsm8k[1]}"]
    recipe = load_recipe(f"chat/{method}", [*keys, *data, f"run.dir={tmp_path / 'run'}"])
    train(1, [recipe])

    run = Run(recipe)
    engine = engine_type(recipe)(recipe, run.assets)
    (dataset,) = run.train.values()
    engine.start_training([dataset])
    tokenizer = transformers.AutoTokenizer.from_pretrained(LANGUAGE)
    model = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE, dtype=torch.float32)
    if method == "lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        first = first_model(engine)
        drawn = {
            f"base_model.{name}": first.value(name)
            for name, _ in first.module.named_parameters()
            if "lora_A" in name
        }
        assert drawn and not model.load_state_dict(drawn, strict=False).unexpected_keys
    with torch.no_grad():
        before = plain_loss(model, tokenizer, Dataset(gsm8k[1])).item()

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, recipe.optim.lr, weight_decay=0)
    mixture = Mixture(recipe, run.train, rows_of=engine.training_rows)
    (packs,) = engine._packs.values()
    expected = []
    for step in range(1, 11):
        leaders = [pick.row for job in step_jobs(mixture, step, Ranks()) for pick in job.picks]
        loss = plain_loss(
            model, tokenizer, [dataset[row] for leader in leaders for row in packs.rows_with(leader)]
        )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        expected.append(loss.item())
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(curve(run.folder), expected, strict=True))
    print(f"{method}: gap {gap:.1e}; test loss {before:.4f} -> {curve(run.folder, 'eval/test/loss')[0]:.4f}")
    assert gap < 1e-5 and curve(run.folder, "eval/test/loss")[0] < before

    command("ds-ckpt", "export", run.folder, tmp_path / "export")
    opened = [transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export")]
    if method == "lora":
        command("ds-ckpt", "export", run.folder, tmp_path / "adapter", "--adapter")
        base = transformers.AutoModelForCausalLM.from_pretrained(LANGUAGE, dtype=torch.float32)
        opened.append(peft.PeftModel.from_pretrained(base, tmp_path / "adapter"))
    tokens = tokenizer("Two and two make", return_tensors="pt")
    with torch.no_grad():
        for exported in opened:
            torch.testing.assert_close(exported(**tokens).logits, model(**tokens).logits, rtol=0, atol=2e-3)


def test_five_checkpoints_of_a_small_adapter_take_little_more_than_the_models_file(gsm8k, tmp_path):
    keys = ["lora.rank=8", "lora.targets=[q_proj, v_proj]", "checkpoint.every=1", "checkpoint.keep=5"]
    keys += ["train.steps=5", "train.global_batch=1", "max_length=256", f"data.train={gsm8k[1]}"]
    train(1, [load_recipe("chat/lora", [*COMMON, *keys, f"run.dir={tmp_path}"])])
    sizes = {path.stat().st_ino: path.stat().st_size for path in tmp_path.glob("checkpoints/**/*")}
    share = sum(sizes.values()) / pretrained_weights("model", LANGUAGE).stat().st_size
    print(f"five checkpoints: {share:.3f} of the model's file")
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 5 and share < 1.2


def test_smolvlm_takes_lora_steps_at_zero_3_where_some_ranks_have_no_picture(shared, tmp_path):
    coco = shared / "data/coco"
    command("ds-shard", "pack", "coco", coco, tmp_path / "captions", "--split", "train2017")
    text = packed(shared / "data/chat/c4_demo.jsonl", tmp_path / "text", 30)
    keys = [
        f"model={VISION}",
        "vision.split_images=false",
        "max_length=128",
        "train.steps=3",
        "deepspeed=zero3",
    ]
    data = f"data.train=[{tmp_path / 'captions'}, {text}]"
    recipe = load_recipe("chat/lora", [*COMMON, *keys, data, f"run.dir={tmp_path / 'run'}"])
    train(2, [recipe])
    assert len(curve(recipe.run.dir)) == 3 and all(0 < loss < 6 for loss in curve(recipe.run.dir))

    mixture = Mixture(recipe, Run(recipe).train)
    sources = [{job.picks[0].dataset for job in step_jobs(mixture, step, Ranks())} for step in (1, 2, 3)]
    assert {0, 1} in sources
    loaded = ds_train.load(recipe.run.dir)
    moved = [name for name, tensor in loaded.model.named_parameters() if "lora_B" in name and tensor.any()]
    assert moved and not any("vision_model" in name for name in moved)
    sample = Dataset(tmp_path / "captions")[0]
    assert f"⟦ {sample.fields['caption']}<end_of_utterance>⟧" in loaded._engine.describe(sample)
    (row,) = loaded.predict(prompt="What is this?", image=next(coco.glob("**/*.jpg")))
    assert row["answer"]


def test_every_real_file_packs_and_trains(shared, tmp_path):
    for file in sorted((shared / "data/chat").glob("*.json*")):
        command("ds-shard", "pack", "chat", file, tmp_path / file.stem)
        model = [f"model={VISION}", "vision.split_images=false"] if file.stem == "mllm_demo" else []
        keys = [
            *COMMON,
            *model,
            "train.steps=1",
            "train.global_batch=1",
            "max_length=512",
            "data.max_bad_samples=1000",
        ]
        run = tmp_path / f"{file.stem}-run"
        train(1, [load_recipe("chat/lora", [*keys, f"data.train={tmp_path / file.stem}", f"run.dir={run}"])])
        assert 0 < curve(run)[0] < 6, file
