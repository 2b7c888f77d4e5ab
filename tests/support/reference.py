"""The documented update and pooling rules in float64 NumPy. Shares nothing with the product."""

import numpy as np


class Reference:
    """Takes the optimizers' options. A gradient is an array, a pair (ids, values), or None."""

    def __init__(self, kind, weights, learning_rate, **options):
        self.kind, self.learning_rate, self.option = kind, learning_rate, options.get
        self.weights = [np.asarray(w).astype(np.float64) for w in weights]
        start = (
            self.option("initial_accumulator_value", 0.1) if kind in ("adagrad", "ftrl") else 0.0
        )
        self.state = [[np.full_like(w, value) for value in (start, 0, 0)] for w in self.weights]
        self.row_steps = [np.zeros(w.shape[:1]) for w in self.weights]
        self.averages = [w.copy() for w in self.weights]
        self.calls = 0
        self.start_again()

    def start_again(self):
        self.sums = [np.zeros_like(w) for w in self.weights]
        self.counts = [np.zeros(w.shape[:1]) for w in self.weights]

    def apply(self, gradients):
        for total, count, gradient in zip(self.sums, self.counts, gradients, strict=True):
            if isinstance(gradient, tuple):
                np.add.at(total, gradient[0], gradient[1])
                np.add.at(count, gradient[0], 1)
            elif gradient is not None:
                total += gradient
                count[...] = 1
        window = self.option("gradient_accumulation_steps", 1)
        done = self.calls // window
        if (self.calls + 1) % window == 0:
            self.update(done + 1, window * self.option("loss_scale_factor", 1))
            self.start_again()
        keep = self.option("ema_momentum", 0.99) if done else 0
        self.averages = [
            keep * a + (1 - keep) * w for a, w in zip(self.averages, self.weights, strict=True)
        ]
        every = self.option("ema_overwrite_frequency")
        if every and (done + 1) % every == 0:
            self.weights = [np.array(average) for average in self.averages]
        self.calls += 1

    def update(self, step, divisor):
        merged = [total / divisor for total in self.sums]
        if self.option("duplicates") == "mean":
            merged = [(g.T / np.maximum(n, 1)).T for g, n in zip(merged, self.counts, strict=True)]
        if limit := self.option("clipvalue"):
            merged = [np.clip(g, -limit, limit) for g in merged]
        if limit := self.option("clipnorm"):
            merged = [g * limit / max(np.sqrt(np.sum(g**2)), limit) for g in merged]
        if limit := self.option("global_clipnorm"):
            norm = np.sqrt(sum(np.sum(g**2) for g in merged))
            merged = [g * limit / max(norm, limit) for g in merged]

        rate = (
            self.learning_rate(self.calls) if callable(self.learning_rate) else self.learning_rate
        )
        for i, gradient in enumerate(merged):
            touched = self.counts[i] > 0
            self.row_steps[i][touched] += 1
            w = self.weights[i][touched] * (1 - rate * self.option("weight_decay", 0))
            g = gradient[touched] + self.option("l2", 0) * w
            state = [array[touched] for array in self.state[i]]
            per_row = self.option("bias_correction") == "per_row" and w.ndim == 2
            t = self.row_steps[i][touched][:, None] if per_row else step
            if self.kind == "ftrl":
                self.weights[i][touched] = self.ftrl(g, w, state, rate)
            else:
                self.weights[i][touched] = w - getattr(self, self.kind)(g, state, rate, t, per_row)
            for array, rows in zip(self.state[i], state, strict=True):
                array[touched] = rows

    def adam(self, g, state, rate, t, per_row):
        b1, b2, eps = (
            self.option("beta_1", 0.9),
            self.option("beta_2", 0.999),
            self.option("epsilon", 1e-7),
        )
        m = state[0] = b1 * state[0] + (1 - b1) * g
        v = state[1] = b2 * state[1] + (1 - b2) * g**2
        if self.option("amsgrad"):
            v = state[2] = np.maximum(state[2], v)
        if per_row:
            return rate * (m / (1 - b1**t)) / (np.sqrt(v / (1 - b2**t)) + eps)
        return rate * np.sqrt(1 - b2**t) / (1 - b1**t) * m / (np.sqrt(v) + eps)

    def adagrad(self, g, state, rate, t, per_row):
        row_wise = self.option("row_wise") and g.ndim == 2
        h = state[0] = state[0] + (np.mean(g**2, 1, keepdims=True) if row_wise else g**2)
        eps = self.option("epsilon", 1e-7)
        return (
            rate
            * g
            / (np.sqrt(h + eps) if self.option("epsilon_inside_sqrt", True) else np.sqrt(h) + eps)
        )

    def ftrl(self, g, w, state, rate):
        l1, l2, shrinkage = (
            self.option(f"{kind}_regularization_strength", 0)
            for kind in ("l1", "l2", "l2_shrinkage")
        )
        power, n = -self.option("learning_rate_power", -0.5), state[0] + g**2
        z = state[1] = state[1] + g + 2 * shrinkage * w - (n**power - state[0] ** power) / rate * w
        state[0] = n
        divisor = (n**power + self.option("beta", 0)) / rate + 2 * l2
        return np.where(np.abs(z) > l1, (np.sign(z) * l1 - z) / divisor, 0)

    def sgd(self, g, state, rate, t, per_row):
        momentum = self.option("momentum", 0)
        velocity = state[0] = momentum * state[0] - rate * g
        return -(momentum * velocity - rate * g if self.option("nesterov") else velocity)


def pool(table, bags, weights, combiner):
    """`bags` and `weights` are lists of lists. An id of None is left out."""
    table = np.asarray(table).astype(np.float64)
    sums = np.zeros((len(bags), table.shape[1]))
    for total, ids, bag_weights in zip(sums, bags, weights, strict=True):
        kept = [(i, w) for i, w in zip(ids, bag_weights, strict=True) if i is not None]
        divisor = {
            "sum": 1,
            "mean": sum(w for _, w in kept),
            "sqrtn": np.sqrt(sum(w * w for _, w in kept)),
        }[combiner]
        if divisor != 0:
            total += sum(w * table[i] for i, w in kept) / divisor
    return sums


def pool_gradients(table, bags, weights, combiner, upstream):
    """Of sum(pool * upstream): for the table by linearity, and for the weights by differences."""
    of_table = pool(np.eye(len(table)), bags, weights, combiner).T @ upstream
    of_weights, step = [], 1e-6
    for ids, bag_weights, row in zip(bags, weights, upstream, strict=True):
        for change in np.eye(len(bag_weights)) * step:
            above, below = (
                pool(table, [ids], [bag_weights + c], combiner) for c in (change, -change)
            )
            of_weights.append((above - below)[0] @ row / (2 * step))
    return of_table, np.array(of_weights)
