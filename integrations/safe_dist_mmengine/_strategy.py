"""Check the model before FlexibleRunner broadcasts its weights, which precedes the wrap."""

import functools
from typing import Any

import torch

import safe_dist
from _safe_dist_shared import debug, switch

_BROADCASTING_STRATEGIES = ("DDPStrategy", "FSDPStrategy")


class _ParametersOf(torch.nn.Module):
    """A view of a model that has its parameters and no buffers.

    Buffers may differ between ranks where DDP leaves them alone, so they wait for its check.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self._named = list(model.named_parameters())

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return iter(self._named)


@functools.cache
def _check_before_broadcast(strategy_class: Any) -> None:
    """Patch a strategy's `_init_model_weights` to call `safe_dist.check_model` first."""
    original = strategy_class._init_model_weights

    @functools.wraps(original)
    def initialise_weights(self: Any, model: Any) -> Any:
        """Check the model if its weights are about to be broadcast, and initialise them."""
        # Only a broadcast to all ranks proves that they are meant to have the same model.
        asked = self.dispatch_kwargs.get("init_weights_for_test_or_val", True)
        if type(self) is strategy_class and asked and hasattr(model, "init_weights"):
            safe_dist.check_model(_ParametersOf(model))
        return original(self, model)

    strategy_class._init_model_weights = initialise_weights


def arrange_model_check(runner: Any) -> None:
    """Arrange the early model check, if the runner's strategy broadcasts the weights."""
    kind: Any = type(getattr(runner, "strategy", None))
    usual = kind.__name__ in _BROADCASTING_STRATEGIES and hasattr(kind, "_init_model_weights")
    if usual and switch() is not False:
        _check_before_broadcast(kind)
    else:
        debug(f"no early model check: the strategy is {kind.__name__}, or SAFE_DIST is off")
