"""A PyTorch optimizer's parameters, for evaluation and for reading and writing slots.

Uses private interfaces: a tensor's `_version`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, finalize, ref

import torch

from optfactory.backends.eager_slots import EagerSlots, Located
from optfactory.backends.pytorch.membership import Membership
from optfactory.backends.pytorch.sharding import reshard_modules
from optfactory.backends.slots import no_such_parameter
from optfactory.core.progress import initial_progress
from optfactory.recipe.parameters import ParameterInfo

_AWAITING: WeakKeyDictionary[Membership, Any] = WeakKeyDictionary()


@contextmanager
def writing_weights() -> Iterator[None]:
    # A trainer may evaluate in inference mode, whose tensors no later step could change.
    with torch.inference_mode(False), torch.no_grad():
        reshard_modules()
        yield


def await_model(run: Membership) -> None:
    """The model's checkpoint may be loaded next, and no gradient must be taken at its weights.

    An optimizer knows no modules, so until training goes on, every module's forward pass checks
    whether the weights have changed.
    """
    watched = [param for group in run.param_groups for param in group["params"][-1:]]
    seen, weak = [param._version for param in watched], ref(run)

    def before_forward(*_: Any) -> None:
        if seen != [param._version for param in watched] and (run := weak()) is not None:
            if run.put_back_due(run.kept):
                stop_awaiting_model(run)
            seen[:] = [param._version for param in watched]

    handle = torch.nn.modules.module.register_module_forward_pre_hook(before_forward)
    _AWAITING[run] = finalize(run, handle.remove)


def stop_awaiting_model(run: Membership) -> None:
    if remove_hook := _AWAITING.pop(run, None):
        remove_hook()


def reset_shared_if_cleared(run: Membership) -> None:
    """`opt.state.clear()` starts a rule afresh, and the slots that parameters share go with it."""
    if not run.state and any(":" in key for key in run.progress):
        run.catch_up()
        fresh = initial_progress(run.recipe, [reader.spec for reader in run.readers()])
        run.progress.update({key: value for key, value in fresh.items() if ":" in key})
        if run.executor.progress:
            run.executor.progress.push(run.progress, True)


class TorchSlots(EagerSlots):
    _run: Membership

    def __init__(self, run: Membership) -> None:
        reset_shared_if_cleared(run)
        super().__init__(run)

    def get(self, param: Any, slot: str) -> Any:
        with torch.inference_mode(False), torch.no_grad():
            return super().get(param, slot)

    def write(self, values: Mapping[str, Any]) -> None:
        with torch.inference_mode(False), torch.no_grad():
            super().write(values)

    def locate(self, param: Any) -> Located:
        run, key = self._run, param if isinstance(param, str) else id(param)
        if not self._is_current(run.places.get(key)):
            run.follow_names()
            run.places = {
                key: (index, row, name, tensor)
                for index, group in enumerate(run.param_groups)
                for row, (name, tensor) in enumerate(
                    zip(run.names[index], group["params"], strict=True)
                )
                for key in (name, *self._described(name).other_names, id(tensor))
            }
        if key not in run.places:
            raise no_such_parameter(param, run.described)
        index, _, name, tensor = run.places[key]
        shape = None if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
        settings = run.readers()[index].read(run.param_groups[index])
        return Located(
            replace(self._described(name), shape=shape), tensor, run.state[tensor], settings
        )

    def _described(self, name: str) -> ParameterInfo:
        return self._run.described.get(name) or ParameterInfo(name, None, named=False)

    def _is_current(self, place: Any) -> bool:
        """A user may have edited the groups."""
        if place is None or place[0] >= len(self._run.param_groups):
            return False
        params = self._run.param_groups[place[0]]["params"]
        return place[1] < len(params) and params[place[1]] is place[3]
