"""Parameters that are DTensors, as FSDP2 and tensor parallelism make them.

The optimizer's state is DTensors too, which is what distributed checkpoints need. A rule that
is elementwise, but for any sums, runs on the local shards. Any other needs whole tensors, which
`owners.py` shares out.

Uses private interfaces: a DTensor's `_local_tensor`, and the registry of FSDP2's modules.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optfactory.backends.pytorch import shard_blocks
from optfactory.backends.pytorch.owners import OwningEngines
from optfactory.backends.pytorch.tensors import TorchTensors
from optfactory.core.contract import outline
from optfactory.core.slots import block_shape, is_range
from optfactory.engines.in_place.device.vectors import indices
from optfactory.engines.in_place.dispatch import Dispatcher
from optfactory.engines.in_place.library import Library
from optfactory.engines.in_place.part import GroupTensors
from optfactory.engines.in_place.planning import Engines
from optfactory.rules import Array

# Importing it takes a second, and no DTensor exists until someone else has.
_DTENSORS = "torch.distributed.tensor"
_CAN_DISTRIBUTE = dist.is_available()


def is_distributed() -> bool:
    """Whether this process is one of a group. If not, nothing is sharded."""
    return _CAN_DISTRIBUTE and dist.is_initialized()


def is_dtensor(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get(_DTENSORS), "DTensor", ()))


def _local(array: Any) -> Any:
    # `to_local` would return a new object each time, and the engines' plans go by identity.
    return array._local_tensor if is_dtensor(array) else array


def _whole(array: Any) -> Any:
    if is_dtensor(array) and array.dtype == torch.int16:  # Neither NCCL nor Gloo can send it.
        return array.int().full_tensor().short()
    return array.full_tensor() if is_dtensor(array) else array


def _placements(shape: Sequence[int], param: Any) -> tuple[Any, ...] | None:
    """A slot that holds matrices of another shape is cut along one axis. A vector stays whole."""
    if shape == param.shape:
        return tuple(param.placements)
    cutting = [axis for axis, how in enumerate(param.placements) if not how.is_replicate()]
    if len(shape) < 2 or min(shape[-2:]) < 2 or not cutting:
        return None
    module, axis = sys.modules[_DTENSORS], max(cutting, key=param.device_mesh.size)
    placements = [module.Replicate()] * len(param.placements)
    placements[axis] = module.Shard(len(shape) - 2)
    return tuple(placements)


def _placed(array: Any, like: Any) -> Any:
    """The same values, sharded as a slot of this shape is for the parameter `like`."""
    placements = is_dtensor(like) and _placements(array.shape, like)
    if not placements:
        return _whole(array)
    mesh = like.device_mesh
    if is_dtensor(array) and array.device_mesh == mesh:
        if array.placements == placements:
            return array
        if array.dtype != torch.int16:
            return array.redistribute(mesh, placements)
    distribute = sys.modules[_DTENSORS].distribute_tensor
    return distribute(_whole(array).to(like.device), mesh, placements, src_data_rank=None)


class ShardableTensors(TorchTensors):
    """A DTensor that no owner has gathered is gathered on every rank, and each keeps its share."""

    def describe(self, arrays: Sequence[Tensor]) -> object:
        shards = [_local(x) for x in arrays if is_dtensor(x)] if is_distributed() else ()
        return super().describe([*arrays, *shards])

    def is_freed(self, array: Any) -> bool:
        return super().is_freed(array if type(array) is Tensor else _local(array))

    def full(self, like: Tensor, shape: tuple[int, ...], dtype: str, value: float) -> Tensor:
        array = super().full(like, shape, dtype, value)
        return _placed(array, like) if is_dtensor(like) else array

    def ranges(self, codes: Tensor) -> Tensor:
        zeros = torch.zeros(block_shape(codes.shape), dtype=torch.float32, device=codes.device)
        return shard_blocks.spread(zeros, codes) if is_dtensor(codes) else zeros

    def has_own_blocks(self, codes: Array, ranges: Array) -> bool:
        return shard_blocks.has_own_blocks(codes, ranges)

    def on_shards(
        self, function: Callable[..., dict[str, Array]], like: Any, state: Mapping[str, Array]
    ) -> dict[str, Array]:
        if not is_dtensor(like):
            return function(like, state)
        if not shard_blocks.is_per_shard(state):
            state = shard_blocks.from_saved(self, "a DTensor", dict(state), (), like)
        arrays = {k: x for k, x in state.items() if getattr(x, "ndim", 0) and not is_range(k)}
        if any(x.shape != like.shape for x in arrays.values()):
            return function(like, state)  # Every rank raises, even one whose shard has that shape.
        placed = {key: _placed(x, like) for key, x in arrays.items()}
        local = {key: _local(x) for key, x in {**state, **placed}.items()}
        return {
            key: placed[key] if key in placed and x is local[key] else _as_slot(key, x, like)
            for key, x in function(_local(like), local).items()
        }

    def conform(self, array: Tensor, like: Tensor, dtype: str, layout: bool) -> Tensor:
        return super().conform(_placed(array, like), like, dtype, layout)

    def to_numpy(self, array: Tensor) -> Any:
        self._check_memory(array)  # Before it is gathered.
        return super().to_numpy(_whole(array))

    def pack_one(self, arrays: Sequence[Tensor]) -> Array:
        return _whole(arrays[0])

    def concatenate(self, arrays: Sequence[Tensor]) -> Tensor:
        return super().concatenate([*map(_whole, arrays)] if is_distributed() else arrays)

    def assign_each(self, arrays: Sequence[Tensor], values: Sequence[Tensor]) -> None:
        if is_distributed() and any(map(is_dtensor, arrays)):
            values = [_local(_placed(x, like)) for x, like in zip(values, arrays, strict=True)]
            arrays = [*map(_local, arrays)]
        super().assign_each(arrays, values)

    def add_to(self, arrays: Sequence[Tensor], operand: Array) -> None:
        super().add_to(*_own_share(arrays, operand))

    def assign(self, arrays: Sequence[Tensor], operand: Array) -> None:
        super().assign(*_own_share(arrays, operand))

    def norms(self, arrays: Sequence[Tensor], p: float) -> Tensor:
        if is_distributed():  # An empty shard has no largest value.
            arrays = [x if x.numel() else x.new_zeros(1) for x in map(_local, arrays)]
        return super().norms(arrays, p)


def _own_share(arrays: Sequence[Tensor], operand: Array) -> tuple[Sequence[Tensor], Array]:
    if isinstance(operand, Tensor) and is_dtensor(target := arrays[0]):
        return [_local(target)], _local(_placed(operand.expand(target.shape), target))
    return arrays, operand


class ShardDispatcher(Dispatcher):
    """Shows the engines local shards in place of DTensors, where the rule can run on those."""

    def __init__(
        self, library: Library, engines: Engines, *arguments: Any, **keywords: Any
    ) -> None:
        super().__init__(library, OwningEngines(engines.name, engines), *arguments, **keywords)
        self._local_states: dict[int, dict[str, Any]] = {}
        self._localised: list[tuple[Any, dict[str, Any], dict[str, Any]]] = []
        self._dtensors: dict[int, tuple[Any, bool]] = {}
        """By position, each parameter that is one, and whether it has a gradient."""

    def bind_grads(self, groups: Sequence[GroupTensors]) -> None:
        self.is_sharded = _DTENSORS in sys.modules and is_distributed()
        if not self.is_sharded:
            super().bind_grads(groups)
            return
        pairs = enumerate(
            x for group in groups for x in zip(group.params, group.grads, strict=True)
        )
        self._dtensors = {i: (p, grad is not None) for i, (p, grad) in pairs if is_dtensor(p)}
        self._localised = []
        super().bind_grads([self._local_group(group) for group in groups])
        self._local_states = {id(state): local for _, state, local in self._localised}
        for param, state, local in self._localised:
            for key, shard in local.items():
                if shard is not _local(state.get(key)):  # Planning made or replaced it.
                    state[key] = _as_slot(key, shard, param)
                    local[key] = _local(state[key])

    def _local_group(self, group: GroupTensors) -> GroupTensors:
        if not outline(self._bound or group.settings.bound).local:
            return group
        params, grads, states = list(group.params), list(group.grads), list(group.states)
        sizes = {}
        for i, (param, grad, state) in enumerate(zip(params, grads, states, strict=True)):
            if is_dtensor(param):
                local = states[i] = self._local_states.get(id(state), {})
                local.clear()
                local.update({key: _local(array) for key, array in state.items()})
                params[i] = _local(param)
                if param.ndim:  # One value is whole on every rank.
                    sizes[group.names[i]] = param.numel()
                grads[i] = None if grad is None else _local(_placed(grad, param))
                self._localised.append((param, state, local))
        return group._replace(params=params, grads=grads, states=states, whole_sizes=sizes)

    def mark_written(self) -> None:
        """A DTensor counts its versions apart from its shard's."""
        self._library.written([param for param, has_grad in self._dtensors.values() if has_grad])

    def over_ranks(self, shares: Array, largest: bool = False) -> Array:
        """The result is equal on every rank. A plain tensor is whole already."""
        alike: dict[tuple[Any, tuple[int, ...]], list[int]] = {}
        for position, (param, _) in self._dtensors.items() if self.is_sharded else ():
            split = tuple(i for i, how in enumerate(param.placements) if not how.is_replicate())
            alike.setdefault((param.device_mesh, split), []).append(position)
        operation = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        for (mesh, split), positions in alike.items():
            every = torch.as_tensor(shares)  # It shares their memory.
            own = every[rows := indices(positions, every.device)].to(mesh.device_type, copy=True)
            if largest:  # A maximum over ranks can lose a NaN.
                own = own.nan_to_num(math.inf, math.inf)
            for axis in split:
                dist.all_reduce(own, operation, mesh.get_group(axis))
            every[rows] = own.to(every.device)
        return shares


def _as_slot(key: str, shard: Tensor, like: Any) -> Any:
    """The DTensor of which this is a shard. Counters and a shard's ranges stay plain."""
    if is_range(key) or not shard.ndim:
        return shard
    return sys.modules[_DTENSORS].DTensor.from_local(
        shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def reshard_modules() -> None:
    """FSDP2's root keeps its gathered weights after a forward pass, and would not see a change."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and hasattr(fsdp, "FSDPModule") and is_distributed():
        for module in list(
            sys.modules["torch.distributed._composable_state"]._module_state_mapping
        ):
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()
