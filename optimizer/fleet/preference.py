"""Which of two fleets is the better."""

from typing import NamedTuple

from optimizer.fleet.fleet import Fleet

NODE_LOSS_WEIGHT = 0.2  # a judgement, not a measurement


def dependable_discount(node_loss: float) -> float:
    return 1 - NODE_LOSS_WEIGHT * node_loss


class Preference(NamedTuple):
    """Throughput counts after `lost_nodes` have failed.

    A dependable fleet's throughput is discounted by a fifth of the share that its worst lost node would take.
    """

    dependable: bool = False
    lost_nodes: int = 0

    def discount(self, fleet: Fleet) -> float:
        return dependable_discount(fleet.node_loss()) if self.dependable else 1.0

    def score(self, fleet: Fleet) -> float:
        rate = fleet.rate(self.lost_nodes)
        return rate * self.discount(fleet) if rate else 0.0
