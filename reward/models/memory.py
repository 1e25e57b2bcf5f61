"""The one owner of the decision which models are in memory."""

from typing import Protocol, Self, runtime_checkable


@runtime_checkable
class Releasable(Protocol):
    """A model, judge, writer or reward whose weights load on first use."""

    def release(self) -> None:
        """Free the weights until they are next needed."""


@runtime_checkable
class DeviceReserver(Protocol):
    """A model that reserves device memory when it loads, as a vLLM engine does."""

    def allow_whole_device(self) -> None:
        """Let the model reserve all free memory, until it is released."""


class ModelMemoryManager:
    """Keeps only the models of the current stage in memory.

    A stage calls `activate` with what it is about to use. As a context manager, it releases everything on
    exit.
    """

    def __init__(self) -> None:
        self._active: list[Releasable] = []

    def activate(self, *components: object) -> None:
        """Release every active component that is not among `components`, and make those the active ones.

        Args:
            components: What the next stage uses. Objects without a `release` method, such as plain reward
                functions and None, are ignored. A model that is alone may reserve the whole device.
        """
        required = [component for component in components if isinstance(component, Releasable)]
        for component in self._active:
            if not any(component is other for other in required):
                component.release()
        self._active = required
        if len(required) == 1 and isinstance(required[0], DeviceReserver):
            required[0].allow_whole_device()

    def release_all(self) -> None:
        """Release every active component, as before a trainer loads its own model."""
        self.activate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release_all()
