"""The `chainer.Optimizer` that every portable rule gets.

Uses private interfaces: a parameter's `_grad`, `_data` and `_loss_scale`, and the hook tables.
Chainer's last release is pinned.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import chainer
import numpy as np

from optfactory.backends.attributes import options_named, read_attribute
from optfactory.backends.chainer.run import ChainerRun
from optfactory.backends.chainer.update_rule import Hyperparameter, UpdateRule
from optfactory.backends.declaration import refuse_lazy_rows
from optfactory.backends.evaluation import SAVED_KEYS, TRAINING
from optfactory.backends.saved_windows import check_window
from optfactory.core.progress import initial_progress
from optfactory.recipe.model import Recipe

_TESTED = "7.8.1"


class _MainHyperparameter(Hyperparameter):
    """`optimizer.hyperparam`: writing to it changes the optimizer's own values."""

    def __init__(self, run: ChainerRun) -> None:
        super().__init__(run.recipe.optimizer, run.options)
        self.__dict__["_run"] = run

    def __setattr__(self, spelling: str, value: Any) -> None:
        self._run.set_option(spelling, value)


class Optimizer(chainer.GradientMethod):  # type: ignore[misc]
    """Runs a recipe on a link, which is given here or to `setup`.

    Each hyperparameter is an attribute, under any of its spellings.
    """

    def __init__(self, recipe: Recipe, link: Any = None, engine: str = "auto") -> None:
        super().__init__()
        refuse_lazy_rows(recipe)
        self.optfactory_run = ChainerRun(recipe, engine)
        self.hyperparam = _MainHyperparameter(self.optfactory_run)
        if link is not None:
            self.setup(link)

    def __getattr__(self, spelling: str) -> Any:
        return read_attribute(self, spelling, lambda name: self.optfactory_run.options[name])

    def __setattr__(self, spelling: str, value: Any) -> None:
        run = vars(self).get("optfactory_run")
        if options_named(self, spelling):
            self.optfactory_run.set_option(spelling, value)
        elif run is not None and (spelling == "betas" or spelling in run.foreign_spellings):
            run.recipe.optimizer.normalise({spelling: value})  # Its error names the convention.
        else:
            super().__setattr__(spelling, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.optfactory_run.evaluating == "loaded":
            self.optfactory_run.put_back_due(self.optfactory_run.kept)

    @property
    def t(self) -> int:
        return self.optfactory_run.calls

    @t.setter
    def t(self, count: int) -> None:
        self.optfactory_run.calls = count

    def setup(self, link: Any) -> "Optimizer":
        self.optfactory_run.set_up(link)
        chainer.Optimizer.setup(self, link)
        self.optfactory_run.check_engine()
        return self

    def use_fp32_update(self, flag: bool = True) -> None:
        """float16 parameters are always updated in float32, so there is nothing to switch."""

    def update(self, lossfun: Callable[..., Any] | None = None, *args: Any, **kwds: Any) -> None:
        """Update the whole link. Given `lossfun`, first compute the gradients from it."""
        run = self.optfactory_run
        run.check_set_up()
        if run.evaluating:
            run.check_training("step")
        if lossfun is not None:
            loss = lossfun(*args, **kwds)
            clear = getattr(self, "_use_cleargrads", True)
            (self.target.cleargrads if clear else self.target.zerograds)()
            loss.backward(loss_scale=self._loss_scale)
            del loss
        params, hooks = run.params, self._hookable
        if not (
            self._loss_scaling_is_dynamic or hooks._pre_update_hooks or hooks._post_update_hooks
        ):
            run.calls += 1
            if chainer.__version__ == _TESTED and (groups := run.usual_groups()) is not None:
                run.step(groups, 1 / float(params[0]._loss_scale or 1.0))
            else:
                self._apply(_gradients(params))
            return
        # Chainer's hooks and overflow check need zeros in place of missing gradients.
        missing = [grad is None for grad in _gradients(params)]
        self.reallocate_cleared_grads()
        self.check_nan_in_grads()
        self.call_hooks("pre")
        self.t += 1
        if self.is_safe_to_update():
            self._apply(
                [None if m else g for m, g in zip(missing, _gradients(params), strict=True)]
            )
        elif run.recipe.accumulate > 1:
            run.step(run.group_tensors(_gradients(params)), found_inf=True)
        self.call_hooks("post")
        for param, was_missing in zip(params, missing, strict=True):
            if was_missing and param.array is not None:
                param.cleargrad()
        self.update_loss_scale()

    def _apply(self, grads: list[Any]) -> None:
        run = self.optfactory_run
        params, rules = run.params, run.rules
        if _are_treated_alike(params, rules):
            run.step(run.group_tensors(grads), 1 / float(params[0]._loss_scale or 1.0))
            return
        for position, (param, rule) in enumerate(zip(params, rules, strict=True)):
            if param.update_rule is rule and rule.enabled and grads[position] is not None:
                if param._loss_scale:
                    grads[position] /= param._loss_scale
                rule._hookable.call_hooks("pre", (rule, param))
                grads[position] = _gradients([param])[0]
            else:
                grads[position] = None
        run.step(run.group_tensors(grads))
        frozen = run.frozen
        for position, (param, rule) in enumerate(zip(params, rules, strict=True)):
            if grads[position] is not None:
                rule._hookable.call_hooks("post", (rule, param))
            elif param.update_rule is not rule and position not in frozen:
                if param.array is not None and param.grad is not None:
                    param.update()  # The user gave this parameter another optimizer's rule.

    def serialize(self, serializer: Any) -> None:
        """Save to, or load from, a snapshot. One of Chainer's matching optimizer loads too."""
        run = self.optfactory_run
        run.check_set_up()
        if not isinstance(serializer, chainer.Deserializer):
            self._serialize_rules(serializer)
            for name, arrays in run.kept_on_host().items():
                for key, value in arrays.items():
                    serializer(f"optfactory_{key}:{name}", np.asarray(value))
            marks = {"former": run.former, "overflowed": run.window_overflowed}
            for key, value in (run.progress | marks).items():
                serializer(f"optfactory_{key}", np.array(float(value)))
            return

        def stored(key: str, absent: Any) -> Any:
            with suppress(KeyError):
                return type(absent)(serializer(f"optfactory_{key}", np.array(float(absent))))
            return absent

        check_window(stored("micro_batches", 0), run.recipe.accumulate)
        with run.reading(stored("former", stored("updates", -1) >= 0)):
            run.check_snapshot(
                {
                    rule.name: rule.read(serializer[path])
                    for path, rule, _ in self._rules_by_path()
                    if getattr(rule, "run", None) is run
                }
            )
        weights = self._training_weights(serializer)
        self._serialize_rules(serializer)
        # Chainer's own snapshots count updates, and nothing else.
        fresh = initial_progress(run.recipe) | {"updates": int(self.t)}
        progress = {key: stored(key, value) for key, value in fresh.items()}
        run.resume_at(progress, stored("overflowed", False))
        run.refresh()
        run.load_training_weights(weights, None, None)

    def _training_weights(self, serializer: Any) -> dict[str, dict[str, Any]]:
        """What a snapshot that was taken inside `eval_weights` holds."""
        found: dict[str, dict[str, Any]] = {}
        for info in self.optfactory_run.infos():
            with suppress(KeyError):
                own = {key: serializer(f"optfactory_{key}:{info.name}", None) for key in SAVED_KEYS}
                if own[TRAINING] is not None:
                    found[info.name] = {key: np.array(x) for key, x in own.items()}
        return found

    def _rules_by_path(self) -> list[tuple[str, Any, Any]]:
        """A frozen parameter may carry another optimizer's rule, whose state is not this one's."""
        run = self.optfactory_run
        own = {id(run.params[position]): run.rules[position] for position in run.frozen}
        rules = ((path, own.get(id(p), p.update_rule), p) for path, p in self.target.namedparams())
        return [(path, rule, param) for path, rule, param in rules if rule is not None]

    def _serialize_rules(self, serializer: Any) -> None:
        self.t = serializer("t", self.t)
        self.epoch: int = serializer("epoch", self.epoch)
        for path, rule, param in self._rules_by_path():
            if isinstance(rule, UpdateRule) and not isinstance(serializer, chainer.Deserializer):
                rule.write(serializer[path], param.array)
            else:
                rule.serialize(serializer[path])


def _are_treated_alike(params: Sequence[Any], rules: Sequence[Any]) -> bool:
    """Whether all have their own enabled rules, no hooks, and one loss scale."""
    scale = params[0]._loss_scale
    for param, rule in zip(params, rules, strict=True):
        hooks = rule._hookable
        if param.update_rule is not rule or not rule.enabled or param._loss_scale != scale:
            return False
        if hooks._pre_update_hooks or hooks._post_update_hooks:
            return False
    return True


def _gradients(params: Sequence[Any]) -> list[Any]:
    """The parameters' gradient arrays. The `grad` property costs more than a small update."""
    if chainer.__version__ != _TESTED:
        return [p.grad for p in params]
    return [p._grad if (variable := p._grad_var) is None else variable._data[0] for p in params]
