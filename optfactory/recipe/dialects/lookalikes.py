"""What tells a tool's file from that of another program with some of the same keys."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from optfactory.options import spelled
from optfactory.recipe.dialects import signatures
from optfactory.recipe.dialects.config import Config, keys_of
from optfactory.recipe.dialects.settings import LOOP_SECTION


class _Keys(NamedTuple):
    """Patterns of a tool's top-level keys. One may include the value: `opt=noam`."""

    own: str
    shared: str  # Other programs have these too, so they neither prove nor disprove anything.


class _Relative(NamedTuple):
    """A program that trains differently on the same keys."""

    name: str
    marks: str  # Any of these gives it away. `a+b` needs both.
    defaults: str = ""  # If only these keys' defaults differ, a file that states them reads right.


_ANY_TOOLS = r"seed|(output|data)_dir|(num_)?workers|log_(level|interval)|resume|local_rank"
_KEYS = {
    "huggingface": _Keys(
        own=r"per_device_(train|eval)_batch_size|(eval|evaluation|save|logging|hub)_strategy|"
        r"do_(train|eval|predict)|lr_scheduler_(type|kwargs)|report_to|overwrite_output_dir|"
        r"model_name_or_path|remove_unused_columns|load_best_model_at_end|"
        r"optim=\w+_(torch|apex|32bit)\w*",
        shared=r"(eval|save|logging)_steps|save_(total_limit|only_model|on_each_node|safetensors)|"
        r"eval_(delay|on_start|do_concat_batches|use_gather_object|accumulation_steps)|"
        r"logging_(dir|first_step|nan_inf_filter)|log_(on_each_node|level_replica)|"
        r"(hub|ddp|dataloader|fsdp|torch|trackio|include|bf16|fp16|\w+_checkpointing)(_\w+)?|"
        r"use_(cache|cpu|liger_kernel|mps_device)|label_(names|smoothing_factor)|no_cuda|tf32|"
        r"push_to_hub|disable_tqdm|metric_for_best_model|greater_is_better|group_by_length|debug|"
        r"resume_from_checkpoint|neftune_noise_alpha|auto_find_batch_size|project|run_name|"
        r"(accelerator|parallelism|liger_kernel)_config|prediction_loss_only|full_determinism|"
        r"ignore_data_skip|skip_memory_metrics|length_column_name|batch_eval_metrics|data_seed|"
        r"average_tokens_across_devices|restore_callback_states_from_checkpoint|"
        r"enable_jit_checkpoint|train_sampling_strategy|"
        # What the scripts around a Trainer add.
        r"(model|task|config|tokenizer|dataset(_config)?)_name|(train|validation|test)_file|"
        r"cache_dir|trust_remote_code|max_(seq_|source_|target_)?length|lora_\w+",
    ),
    "deepspeed": _Keys(
        own=r"zero_\w+|train_micro_batch_size_per_gpu|steps_per_print|wall_clock_breakdown|"
        r"prescale_gradients|flops_profiler|comms_logger|csv_monitor|dump_state|memory_breakdown|"
        r"communication_data_type|gradient_predivide_factor|disable_allgather",
        shared=r"amp|tensorboard|wandb|activation_checkpointing|sparse_gradients|data_types|aio|"
        r"autotuning|elasticity|checkpoint|pipeline|compile|hybrid_engine|torch_autocast",
    ),
    "espnet1": _Keys(
        own="|".join([*signatures.ESPNET1, r"batchsize|[ed](layers|units)|adim|aheads|opt=noam"]),
        shared=r"epochs?|batch_\w+|maxlen\w*|layer|unit|dropout_rate",
    ),
    "espnet2": _Keys(
        own="|".join([*signatures.ESPNET2, r"\w+_conf|batch_bins|num_att_plot"]),
        shared=r"max_epoch|batch_(size|type)|num_iters_per_epoch|use_amp|init|encoder|decoder",
    ),
    "timm": _Keys(
        own=r"sched(_on_updates)?|opt_(eps|betas|kwargs)|lr_(base|cycle_\w+)|cooldown_epochs|"
        r"warmup_prefix|clip_mode|aa|reprob|remode|model_ema\w*",
        shared=r"model|pretrained|num_classes|(img|input|batch)_size|dataset|output|experiment|"
        r"amp\w*|drop\w*|mixup\w*|cutmix\w*|smoothing|color_jitter|crop_pct|channels_last|"
        r"[hv]flip|scale|ratio|mean|std|(train_)?interpolation|in_chans|gp|pin_mem|(sync|dist)_bn|"
        r"(train|val)_split|validation_batch_size|(initial_|grad_)checkpoint(ing)?|checkpoint_hist|"
        r"eval_metric|aug_(repeats|splits)|re(count|split)|(bce|jsd)_loss|log_wandb|no_prefetcher|"
        r"torchcompile|device",
    ),
}
_PLUGIN = "which the plugin optfactory-dialects reads"
_AXOLOTL = _Relative(f"Axolotl, {_PLUGIN}", "base_model+datasets base_model+sequence_len")
_PADDLE = _Relative("PaddleSpeech", "train_manifest n_epoch")
_RELATIVES = {
    None: (_AXOLOTL, _Relative(f"MMEngine, {_PLUGIN}", "optim_wrapper param_scheduler")),
    "huggingface": (
        _Relative("LLaMA-Factory v1", "dist_config batching_strategy model+cutoff_len"),
        _AXOLOTL,
        _Relative("an Accelerate script", "with_tracking checkpointing_steps max_train_steps"),
        _Relative("a Diffusers script", "pretrained_model_name_or_path+train_batch_size"),
        _Relative("Simple Transformers", "manual_seed reprocess_input_data"),
        _Relative("MaxText", "per_device_batch_size+steps"),
        _Relative("a trainer with other batches", "micro_batch_size global_batch_size"),
        _Relative("TRL", "dataset_text_field num_generations loss_type packing", "learning_rate"),
        _Relative(
            "ms-swift",
            "model+train_type model+tuner_type",
            "learning_rate lr_scheduler_type weight_decay adam_beta2 gradient_accumulation_steps",
        ),
    ),
    "deepspeed": (_Relative("GPT-NeoX", "train_iters pipe_parallel_size"),),
    "espnet1": (_PADDLE,),
    "espnet2": (_PADDLE, _Relative("WeNet or FunASR", "dataset_conf", "optim grad_clip")),
    "timm": (_Relative("DeiT or BEiT", "unscale_lr distillation_type nb_classes"),),
    "lightning": (_Relative("LitGPT", "train+out_dir train+checkpoint_dir train+logger_name"),),
}
# A script may add sections to a tool's flat keys, but these suggest a layout of its own.
_LAYOUT = re.compile(rf"model|net(work)?|data(set)?|env|agent|policy|{LOOP_SECTION.pattern}")


def foreign_keys(config: Config, dialect: str) -> list[str]:
    """Return the unread keys that the tool lacks, unless one of the file's is the tool's alone."""
    data = config.data
    pairs = [f"{spelled(key)}={value}" for key, value in data.items() if isinstance(value, str)]
    marks = [*keys_of(data), *pairs]
    if dialect not in _KEYS or any(re.fullmatch(_KEYS[dialect].own, key) for key in marks):
        return []
    # Many programs have one of these two, and only DeepSpeed has both.
    if "train_batch_size" in keys_of(data) and "params" in keys_of(data.get("optimizer")):
        return []
    shared = re.compile(f"{_KEYS[dialect].shared}|{_ANY_TOOLS}")
    others = [key for key in config.unread() if not shared.fullmatch(spelled(key))]
    added = {k for k in others if isinstance(config.peek(k), Mapping)}
    return [key for key in others if key not in added or _LAYOUT.fullmatch(spelled(key))]


def relative_of(data: Mapping[Any, Any], dialect: str | None, unstated: Any = ()) -> str | None:
    """Name the relative of a dialect, or of none, that the keys give away."""
    for relative in _RELATIVES.get(dialect, ()):
        marks = [mark for mark in relative.marks.split() if keys_of(data) >= set(mark.split("+"))]
        differing = [key for key in relative.defaults.split() if key in unstated]
        if marks and (differing or not relative.defaults):
            named = ", ".join(dict.fromkeys("+".join(marks).split("+")))
            how = f", whose default for {', '.join(differing)} differs" if differing else ""
            return f"Going by {named}, this is for {relative.name}{how}."
    return None


def doubt(config: Config, dialect: str) -> str | None:
    """Say why a file that has been read may be another program's, if anything suggests so."""
    defaulted = {note.key for note in config.notes.values() if note.status == "defaulted"}
    if named := relative_of(config.data, dialect, defaulted):
        return named
    if foreign := ", ".join(foreign_keys(config, dialect)[:5]):
        reason = f"none of its keys is {dialect}'s alone, and {dialect} has no {foreign}"
        return f"This may be another program's file: {reason}."
    return None
