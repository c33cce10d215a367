"""CUDA cards that are not there, so that the code's GPU branches run on a CPU.

    with cards(2, T4) as machine:
        evaluate(model, tasks)
    assert not machine.planned_shapes

Tensors stay on the CPU and claim to be on a card. The stand-in raises where CUDA would, checks the arguments of the
operators that only a card has, and counts the host's waits. It cannot show a kernel's rounding or speed, the memory in
use, or a race between streams. `torch.cuda.is_available()` stays false, since libraries remember its answer.
"""

from tests.stand_in_card.graphs import Operations, Recorder
from tests.stand_in_card.machine import A100, H100, T4, cards, counting_waits, standing_in, start_on_two_cards
from tests.stand_in_card.triton_launches import compiling, interpreting

__all__ = [
    "A100",
    "H100",
    "T4",
    "Operations",
    "Recorder",
    "cards",
    "compiling",
    "counting_waits",
    "interpreting",
    "standing_in",
    "start_on_two_cards",
]
