"""What each seed draws."""

from dataclasses import dataclass

from models.sweep import layers, tensors
from models.sweep.draw import Dice, Draw

FAMILIES = [*layers.FAMILIES, *tensors.FAMILIES]


@dataclass(frozen=True)
class Budget:
    """The largest draw for a device. One under a hundredth of both would mostly time a launch."""

    elements: int
    operations: int

    def admits(self, draw: Draw) -> bool:
        return 0.01 <= max(draw.elements / self.elements, draw.operations / self.operations) <= 1


CPU = Budget(elements=1 << 23, operations=2 * 10**9)
GPU = Budget(elements=1 << 26, operations=3 * 10**11)


def family_of(seed: int) -> str:
    return FAMILIES[seed % len(FAMILIES)].__name__


def draw(seed: int, budget: Budget) -> Draw:
    dice = Dice(seed)
    while not budget.admits(drawn := FAMILIES[seed % len(FAMILIES)](dice)):
        pass
    drawn.symbolic = bool(drawn.free) and dice.random() < 0.3
    drawn.label += ", symbolic" * drawn.symbolic
    return drawn
