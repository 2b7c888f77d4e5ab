from collections.abc import Sequence

import numpy as np

def instruction_sets() -> list[str]: ...
def apply(
    rule: str,
    weights: np.ndarray,
    states: Sequence[np.ndarray],
    gradient: np.ndarray,
    ids: np.ndarray | None,
    *,
    hyperparameters: Sequence[float],
    learning_rate: float,
    gradient_scale: float = 1.0,
    weight_decay: float = 0.0,
    l2: float = 0.0,
    mean: bool = False,
    isa: str = ...,
    threads: int = 1,
) -> None: ...
