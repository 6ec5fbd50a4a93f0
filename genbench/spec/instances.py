"""AWS's Neuron chips and the instances that hold them, from AWS's architecture pages."""

from typing import NamedTuple

CORES_PER_CHIP = 2
# sysfs gives what is in use, but no capacity.
CORE_MEMORY_BYTES = 16 * 2**30


class ChipKind(NamedTuple):
    # optimum-neuron's name for the instance family.
    family: str
    # The numbers of cores that a model can be split over.
    degrees: tuple[int, ...]


# By the driver's name for each. Both run the same compiled code.
CHIP_KINDS = {"Inferentia2": ChipKind("inf2", (1, 2, 4, 8, 12, 24)), "Trainium1": ChipKind("trn1", (1, 2, 8, 16, 32))}
COMPILER_TARGET = "trn1"

# The kind of chip, and how many.
INSTANCES = {
    "inf2.xlarge": ("Inferentia2", 1),
    "inf2.8xlarge": ("Inferentia2", 1),
    "inf2.24xlarge": ("Inferentia2", 6),
    "inf2.48xlarge": ("Inferentia2", 12),
    "trn1.2xlarge": ("Trainium1", 1),
    "trn1.32xlarge": ("Trainium1", 16),
}
