"""Keys that give a tool away, where two tools share others (`opt`, `optim`)."""

from collections.abc import Mapping
from typing import Any

from optfactory.recipe.dialects.config import keys_of

ESPNET1 = frozenset(
    "eps_decay transformer_lr transformer_warmup_steps noam_adim gradclip schedulers model_module "
    "maxlen_in sortagrad mtlalpha etype".split()
)
# Other tools have these too, but not beside `opt`.
ESPNET1_BESIDE_OPT = frozenset("accum_grad grad_clip grad_noise adim criterion eps epoch".split())
TIMM = frozenset(
    "sched sched_on_updates opt_eps opt_betas opt_kwargs warmup_epochs warmup_lr warmup_prefix "
    "cooldown_epochs decay_epochs decay_milestones lr_base lr_cycle_limit clip_grad clip_mode "
    "grad_accum_steps layer_decay".split()
)
ESPNET2 = frozenset(
    "optim_conf optim2 optim2_conf scheduler_conf exclude_weight_decay grad_clip_type "
    "val_scheduler_criterion best_model_criterion keep_nbest_models".split()
)
HUGGINGFACE = frozenset(
    "lr_scheduler_type lr_scheduler_kwargs adam_beta1 adam_beta2 adam_epsilon num_train_epochs "
    "per_device_train_batch_size".split()
)


def marks_espnet1(data: Mapping[Any, Any]) -> bool:
    """Whether a key, or the way that it is spelled, is ESPnet 1's alone."""
    keys = keys_of(data)
    language_model = "batchsize" in keys and keys & {"layer", "unit", "maxlen"}
    return bool(keys & ESPNET1 or language_model or {"accum-grad", "grad-clip"} & data.keys())


def names_classes(data: Any) -> bool:
    """Whether a config has class paths. A key such as `learning_rate` is then its own."""
    if not isinstance(data, Mapping):
        return False
    marked = not {"_target_", "class_path", "_component_"}.isdisjoint(data)
    return marked or any(map(names_classes, data.values()))
