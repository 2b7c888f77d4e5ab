"""The rules by which parameter servers accept a push, and apply it or let it wait."""

from dataclasses import dataclass

from tf_sparse import arguments


@dataclass(frozen=True)
class PushRules:
    """The arguments of `ParameterServerTrainer`."""

    grads_to_wait: int
    max_staleness: int | None
    staleness_modulation: bool
    sparse_reduction: str

    def __post_init__(self) -> None:
        arguments.positive_integer("grads_to_wait", self.grads_to_wait)
        arguments.one_of("sparse_reduction", self.sparse_reduction, ("mean", "sum"))
        limit = self.max_staleness
        if limit is not None and not (arguments.is_integer(limit) and limit >= 0):
            raise ValueError(
                "`max_staleness` must be None or an integer from 0 up. "
                f"Received: max_staleness={limit!r}"
            )
        if self.staleness_modulation and self.synchronous:
            raise ValueError(
                "`staleness_modulation` needs grads_to_wait=1: pushes that are applied together "
                "share one learning rate."
            )

    @property
    def synchronous(self) -> bool:
        """Whether pushes wait to be applied together."""
        return self.grads_to_wait > 1

    @property
    def limit(self) -> int | None:
        """The most staleness that is accepted."""
        return 0 if self.max_staleness is None and self.synchronous else self.max_staleness

    @property
    def in_rounds(self) -> bool:
        """Whether any push beyond those that an update still waits for would be rejected."""
        return self.synchronous and self.limit == 0
