"""The optimization setting that a key's name suggests, in any tool's spelling."""

import re

from optfactory.options import spelled

LOOP_SECTION = re.compile(
    r"(train(ing|er)?|optimi[sz]ation|solver|hparams|hyperparameters)(_(args|cfg|conf(ig)?|params))?"
)
# Programs warm up and schedule these too.
OTHER_QUANTITY = re.compile(
    r"(?<![a-z])(kld?|loss|beta|temp(erature)?|tau|ema|noise|drop(out)?|mask(ing)?|sampl\w+|"
    r"profil\w+|prun\w+|sparsity|reward|curriculum|data(set)?|eval|log(ging)?|turn)(?![a-z])"
)
_OPTIMIZER, _SCHEDULER = r"opt(im(i[sz]er)?)?", r"(lr_?)?sched(uler?)?s?"
_NAME, _ARGUMENTS = r"(_(name|type|cls|class))?", r"_(args|kwargs|cfg|conf(ig)?|params)"
# The first that fits counts. An "other" setting is one of several, so none stands for another.
_SETTINGS = {
    "optimizer": _OPTIMIZER + _NAME,
    "arguments": _OPTIMIZER + _ARGUMENTS,
    "scheduler": rf"{_SCHEDULER}{_NAME}|lr_(policy|decay\w*)",
    "scheduler arguments": rf"({_SCHEDULER}|lr){_ARGUMENTS}",
    "rate": r"((base|init|initial|max|peak)_)?(lr0?|learn(ing)?_?rate)",
    "decay": r"weight_?decay|wd",
    "momentum": r"momentum|nesterov|dampening",
    "betas": r"((adamw?|opt)_)?beta(s|_?[12])|adamw?_b[12]",
    "epsilon": r"((adamw?|opt)_)?eps(ilon)?",
    "amsgrad": "amsgrad",
    "clipping": r"((max|global)_)?grad(ient)?_?(clip|norm)\w*|clip_?(grad\w*|norm|value)?|max_norm",
    "accumulation": r"((num_)?grad(ient)?_)?accum\w*|grad_acc(_steps)?|update_freq|iter_size",
    "whole batch": r"(global|effective|total)_(train_)?batch_size",
    "other optimizer": rf"\w+_{_OPTIMIZER}({_NAME}|{_ARGUMENTS})|optimi[sz]ers|optim_wrapper",
    "other rate": r"\w+_(lr|learning_rate)(_(ratio|scale|mult|factor|frac\w*))?|blr|"
    r"learning_rate_\w+|lr_(m(in|ax)|init|start|end|final|base|backbone|head|mult|scale|factor|"
    r"gamma|steps?|step_size|drop|[dg])",
    "other scheduler": rf"\w+_{_SCHEDULER}({_NAME}|{_ARGUMENTS})|(lr_)?milestones|"
    r"(start_)?decay_(steps|epochs|rate|style)|cooldown_(steps|iters|frac\w*)|anneal_lr",
    "other decay": r"\w+_weight_decay|weight_decay_\w+|no_decay\w*|layer_?(wise)?(_lr)?_decay\w*",
    "other groups": r"(param|lr)_groups|paramwise_cfg",
    "warm-up": r"(\w+_)?warm_?up(_\w+)?",
    "length": r"((n|num|max|num_train)_)?epochs?|max_(iters?|updates?)|"
    r"((max|num)_)?(train(ing)?|total)_(steps|iters)",
}
_FORMS = re.compile("|".join(f"(?P<_{i}>{form})" for i, form in enumerate(_SETTINGS.values())))


def setting_of(key: str) -> str | None:
    """Return the setting that a key's name suggests, if any."""
    found = _FORMS.fullmatch(spelled(key))
    setting = found and list(_SETTINGS)[int(str(found.lastgroup)[1:])]
    if setting in ("warm-up", "other scheduler") and OTHER_QUANTITY.search(spelled(key)):
        return None
    return setting
