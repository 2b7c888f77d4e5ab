"""Decides where a collection's tables go, and which of them share a stack."""

import warnings
from collections import defaultdict
from collections.abc import Hashable

from tf_sparse.layers.table_set import Stacking, TableSet
from tf_sparse.tables.layout import Section
from tf_sparse.tables.planner import MAX_REPLICATED_ROWS, Demand, Plan, section_of
from tf_sparse.tables.table import TableOptions

# Tables share a stack only if they agree in these, and in their kind, width, dtype and optimizer.
_SHARED_OPTIONS = (
    "embeddings_regularizer",
    "embeddings_constraint",
    "learning_rate_scale",
    "trainable",
)
# Below this, a replicated table costs a step too little to warn of.
_NOTICEABLE_BYTES = 1 << 20


def plan_for(tables: TableSet) -> Plan:
    holders = {place: tables.holder_count(place) for place in ("auto", "host")}
    demands = {}
    for name, table in tables.options.items():
        placement = tables.placement_of(table)
        rows, on_host = table.partition_over(holders[placement]), placement == "host"
        sizes = table.output_dim, tables.dtype_of(table).size
        demands[name] = Demand(table.sharding, rows, *sizes, on_host, table.may_be_copied)
    # A copy on another parameter server would be no nearer to a worker.
    copies = not tables.transport.topology.has_servers
    return Plan(demands, holders["auto"], holders["host"], copies)


def stacking_for(tables: TableSet) -> Stacking:
    """Groups the tables into stacks, in a way that no plan changes, so that files do not."""
    plan = plan_for(tables)
    stacks: dict[Hashable, dict[str, Section]] = defaultdict(dict)
    for name in plan:
        table = tables.options[name]
        config = TableOptions.get_config(table.without_optimizer())
        shared = repr([table.placement, *(config[option] for option in _SHARED_OPTIONS)])
        likeness = table.storage_class, table.output_dim, tables.dtype_of(table), shared
        optimizer = table.optimizer if table.trainable else None
        key = (*likeness, optimizer) if table.may_share_a_stack else name
        stacks[key][name] = section_of(plan, name)
        _warn_if_large_and_replicated(name, table, plan)
    return {f"embeddings{index}": stack for index, stack in enumerate(stacks.values())}


def _warn_if_large_and_replicated(name: str, table: TableOptions, plan: Plan) -> None:
    size = max(plan[name].bytes_by_device)
    is_large = table.size > MAX_REPLICATED_ROWS and size >= _NOTICEABLE_BYTES
    if is_large and section_of(plan, name).copies > 1:
        warnings.warn(
            f"Table '{name}' is replicated, so every step sums a gradient for the whole table "
            f'({size / 2**20:,.0f} MiB) over the replicas. With sharding="auto" or "rows" a step '
            "costs only the rows that it touches.",
            stacklevel=2,
        )
