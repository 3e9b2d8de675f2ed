import json

import pytest

from data_tools.errors import UserError
from ds_train.recipe.loading import load_recipe
from ds_train.zero.ds_config import resolve_deepspeed

# As the transformers documentation has users write it.
ALL_AUTO = {
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 12},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_max_lr", "total_num_steps"], "auto"),
    },
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "overlap_comm": True},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}


@pytest.fixture
def resolve(tmp_path):
    def resolved(config, *overrides, world=2):
        if not isinstance(config, str):
            (tmp_path / "own.json").write_text("\ufeff" + json.dumps(config, indent=1), newline="\r\n")
            config = tmp_path / "own.json"
        settings = [f"deepspeed={config}", "train.global_batch=24", "train.micro_batch=4", "optim.lr=0.001"]
        return resolve_deepspeed(load_recipe("video-text/tiny", [*settings, *overrides]), world, 100)

    return resolved


def test_auto_values_come_from_the_recipe(resolve):
    config = resolve(ALL_AUTO, "precision=fp16", "optim.clip=0.5")
    assert "auto" not in json.dumps(config)
    assert config["fp16"] == {"enabled": True, "loss_scale": 0, "initial_scale_power": 12}
    assert config["zero_optimization"] == {"stage": 3, "overlap_comm": True}
    assert (config["train_batch_size"], config["gradient_accumulation_steps"]) == (24, 3)
    assert config["gradient_clipping"] == 0.5
    assert not {"optimizer", "scheduler"} & set(config)


def test_comments_and_trailing_commas_read_as_deepspeed_reads_them(resolve, tmp_path):
    (tmp_path / "noted.json").write_text(
        '{\n// mine\n"zero_optimization": {"stage": 2, "sub_group_size": 1e9,},\n}'
    )
    assert resolve(str(tmp_path / "noted.json"))["zero_optimization"] == {"stage": 2, "sub_group_size": 1e9}


def test_no_clipping_means_none_and_not_deepspeeds_default(resolve):
    assert resolve("zero2", "optim.clip=0")["gradient_clipping"] == 0


def test_fillers_round_the_accumulation_up(resolve):
    config = resolve({"train_batch_size": 24}, world=4)
    assert (config["gradient_accumulation_steps"], config["train_batch_size"]) == (2, 32)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"train_batch_size": 64}, "train_batch_size is 64, but train.global_batch is 24"),
        ({"train_micro_batch_size_per_gpu": 2}, "is 2, but train.micro_batch is 4"),
        ({"gradient_accumulation_steps": 1}, "is 1, but the accumulation derived for 2 ranks is 3"),
        ({"gradient_clipping": 5}, "is 5, but optim.clip is 1.0"),
        ({"bf16": {"enabled": True}}, "bf16.enabled is True, but precision is 'fp32'"),
        ({"bfloat16": {"enabled": True}}, "bf16.enabled is True, but precision is 'fp32'"),
        ({"optimizer": {"type": "Adam", "params": {"lr": 0.1}}}, "lr is 0.1, but optim.lr is 0.001"),
        ({"optimizer": {"type": "Lamb"}}, "is 'Lamb', but optim.name is 'adamw'"),
        ({"scheduler": {"type": "WarmupLR"}}, "is 'WarmupLR', but optim.schedule is 'linear'"),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "is 'bf16', but .* is 'fp32'"),
        ({"torch_autocast": {"enabled": True}}, "remove torch_autocast: set"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "nvme"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "nothing at stage 2"),
        ({"data_types": {"buffer_dtype": "bf16"}}, "remove data_types.buffer_dtype"),
        ({"scheduler": {"params": {"cos_min_ratio": 0.1}}}, "is 0.1, but optim.final_ratio is 0.0"),
        ({"zero_optimization": {"stage": 4}}, "must be 0, 1, 2 or 3, not 4"),
        ({"zero_optimization": {"overlap_com": True}}, "overlap_com: .* did you mean overlap_comm"),
        ({"zero_optimization": {"zenflow": {}}}, "remove zero_optimization.zenflow"),
        ({"zero_optimization": {"zero_hpz_partition_size": 2}}, "zero_hpz_partition_size: only 1"),
        ({"zero_optimization": {"offload_optimizer": {"super_offload": True}}}, "super_offload: only false"),
        ({"compile": {"deepcompile": True}, "sequence_parallel_size": 2}, "deepcompile.*sequence_parallel"),
        ({"elasticity": {"enabled": True}}, "remove elasticity"),
        ({"managed_gradient_accumulation": False}, "remove managed_gradient_accumulation"),
        ({"optimizer": {"params": {"amsgrad": True}}}, "remove optimizer.params.amsgrad"),
        ({"zero_optimization": True}, "must be inside an object"),
    ],
)
def test_a_conflict_names_the_file_and_both_values(resolve, config, message):
    with pytest.raises(UserError, match=f"(?s)own.json.*{message}"):
        resolve(config)


def test_a_feature_that_is_switched_off_passes(resolve):
    off = {"elasticity": {"enabled": False, "min_gpus": 1}, "prescale_gradients": False, "pipeline": {}}
    assert resolve(off | {"steps_per_print": 10})["steps_per_print"] == 10


def test_the_files_optimizer_must_be_the_recipes(resolve):
    sgd = {"optimizer": {"type": "SGD", "params": {"momentum": 0.9}}}
    assert "optimizer" not in resolve(sgd, "optim.name=sgd")
    with pytest.raises(UserError, match=r"type is 'AdamW', but optim\.name is 'muon'"):
        resolve(ALL_AUTO, "optim.name=muon")


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bit_at_stage_0_runs_as_stage_1_and_says_so(resolve, caplog, precision):
    assert resolve("zero0", f"precision={precision}")["zero_optimization"]["stage"] == 1
    assert "running ZeRO stage 1" in caplog.text


def test_a_mistyped_preset_suggests_the_nearest(resolve):
    with pytest.raises(UserError, match="did you mean 'zero3-offload'"):
        resolve("zero3_offload")
