"""Which instances share a node. They fail together, so this decides what a lost node costs.

Nodes with the same contents are counted, not listed, so nothing here grows with the fleet.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from costmodel.roles import Phase
from optimizer.integers import Integer, IntegerProgram
from optimizer.option import Option
from optimizer.task import Supply

Group = tuple[Option, ...]  # what one lost node stops: the instances that share it, or one that has whole nodes


def gpus_of(group: Iterable[Option]) -> int:
    return sum(option.gpus for option in group)


def capacity_of(group: Iterable[Option], phase: Phase) -> int:
    return sum(option.capacity for option in group if option.phase == phase)


def spread(supply: Supply, counts: Mapping[Option, int]) -> Counter[Group]:
    """Each instance smaller than a node goes where its phase has least; larger ones first, so that all find room."""
    node = supply.gpu.gpus_per_node
    small = {option: count for option, count in counts.items() if option.gpus < node}
    free, spare = divmod(supply.gpus - sum(o.gpus * count for o, count in counts.items() if o not in small), node)
    per_phase = (sum(count for option, count in small.items() if option.phase == phase) for phase in supply.phases)
    wanted = max(-(-sum(option.gpus * count for option, count in small.items()) // node), *per_phase)
    nodes: Counter[tuple[int, Group]] = Counter({(node, ()): min(wanted, free), (spare, ()): int(wanted > free)})
    for option, left in sorted(small.items(), key=lambda pair: (-pair[0].gpus, pair[1])):
        while left:
            room, group = min(
                ((room, group) for room, group in +nodes if room >= option.gpus),
                key=lambda own: (capacity_of(own[1], option.phase), -own[0]),
                default=(node, ()),
            )
            taken = min(left, max(nodes[room, group], 1))
            nodes.update({(room, group): -taken, (room - option.gpus, (*group, option)): taken})
            left -= taken
    return sum((Counter({group: number}) for (_, group), number in nodes.items() if group), Counter[Group]())


def constrain(model: IntegerProgram, supply: Supply, counts: Mapping[Option, Integer]) -> dict[Group, Integer]:
    """Let the solver choose what shares each node of a supply. Returns how many nodes hold each group."""
    node = supply.gpu.gpus_per_node
    small, (nodes, spare) = [option for option in counts if option.gpus < node], divmod(supply.gpus, node)
    by_phase = (_fillings([option for option in small if option.phase == phase], node) for phase in supply.phases)
    groups = (tuple(itertools.chain(*parts)) for parts in itertools.product(*by_phase))
    shared = {group: model.integer(nodes + 1) for group in groups if 0 < gpus_of(group) <= node}
    for option in small:
        model.add(counts[option] == sum(group.count(option) * number for group, number in shared.items()))
    whole = sum(option.gpus // node * count for option, count in counts.items())
    model.add(whole + sum(number for group, number in shared.items() if gpus_of(group) > spare) <= nodes)
    model.add(whole + sum(shared.values()) <= nodes + (spare > 0))
    return shared


def _fillings(options: Sequence[Option], node: int) -> list[Group]:
    """What one phase may put on a node: nothing, or some instances of its one layout."""
    return [(), *((option,) * count for option in options for count in range(1, node // option.gpus + 1))]
