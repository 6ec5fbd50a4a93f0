"""AWS instances, and their hourly prices: on-demand, Linux, us-east-1.

Prices are from the copy of AWS's price list that Karpenter generates,
pkg/providers/pricing/zz_generated.pricing_aws.go, read in the fork Archong-Liu/karpenter-provider-aws at af487b93.
Sizes and device counts are from the EC2 instance descriptions in moto 5.2.7.
"""

from typing import NamedTuple


class Instance(NamedTuple):
    # For the whole instance, however many of its devices a run uses.
    usd_per_hour: float
    vcpus: int
    memory_gib: int
    gpus: int = 0
    neuron_cores: int = 0


# The day that the price list was generated.
PRICES_AS_OF = "2026-07-13"
PRICE_SOURCE = f"AWS on-demand, Linux, us-east-1, as of {PRICES_AS_OF}"

AWS_INSTANCES: dict[str, Instance] = {
    # Inferentia2 and Trainium
    "inf2.xlarge": Instance(0.7582, 4, 16, neuron_cores=2),
    "inf2.8xlarge": Instance(1.96786, 32, 128, neuron_cores=2),
    "inf2.24xlarge": Instance(6.49063, 96, 384, neuron_cores=12),
    "inf2.48xlarge": Instance(12.98127, 192, 768, neuron_cores=24),
    "trn1.2xlarge": Instance(1.34375, 8, 32, neuron_cores=2),
    "trn1.32xlarge": Instance(21.5, 128, 512, neuron_cores=32),
    # T4
    "g4dn.xlarge": Instance(0.526, 4, 16, gpus=1),
    "g4dn.2xlarge": Instance(0.752, 8, 32, gpus=1),
    "g4dn.4xlarge": Instance(1.204, 16, 64, gpus=1),
    "g4dn.8xlarge": Instance(2.176, 32, 128, gpus=1),
    "g4dn.12xlarge": Instance(3.912, 48, 192, gpus=4),
    "g4dn.16xlarge": Instance(4.352, 64, 256, gpus=1),
    "g4dn.metal": Instance(7.824, 96, 384, gpus=8),
    # A10G
    "g5.xlarge": Instance(1.006, 4, 16, gpus=1),
    "g5.2xlarge": Instance(1.212, 8, 32, gpus=1),
    "g5.4xlarge": Instance(1.624, 16, 64, gpus=1),
    "g5.8xlarge": Instance(2.448, 32, 128, gpus=1),
    "g5.12xlarge": Instance(5.672, 48, 192, gpus=4),
    "g5.16xlarge": Instance(4.096, 64, 256, gpus=1),
    "g5.24xlarge": Instance(8.144, 96, 384, gpus=4),
    "g5.48xlarge": Instance(16.288, 192, 768, gpus=8),
    # L4
    "g6.xlarge": Instance(0.8048, 4, 16, gpus=1),
    "g6.2xlarge": Instance(0.9776, 8, 32, gpus=1),
    "g6.4xlarge": Instance(1.3232, 16, 64, gpus=1),
    "g6.8xlarge": Instance(2.0144, 32, 128, gpus=1),
    "g6.12xlarge": Instance(4.6016, 48, 192, gpus=4),
    "g6.16xlarge": Instance(3.3968, 64, 256, gpus=1),
    "g6.24xlarge": Instance(6.6752, 96, 384, gpus=4),
    "g6.48xlarge": Instance(13.3504, 192, 768, gpus=8),
    # L40S
    "g6e.xlarge": Instance(1.861, 4, 32, gpus=1),
    "g6e.2xlarge": Instance(2.24208, 8, 64, gpus=1),
    "g6e.4xlarge": Instance(3.00424, 16, 128, gpus=1),
    "g6e.8xlarge": Instance(4.52856, 32, 256, gpus=1),
    "g6e.12xlarge": Instance(10.49264, 48, 384, gpus=4),
    "g6e.16xlarge": Instance(7.57719, 64, 512, gpus=1),
    "g6e.24xlarge": Instance(15.06559, 96, 768, gpus=4),
    "g6e.48xlarge": Instance(30.13118, 192, 1536, gpus=8),
    # RTX PRO 6000
    "g7e.2xlarge": Instance(3.36312, 8, 64, gpus=1),
    "g7e.4xlarge": Instance(3.99816, 16, 128, gpus=1),
    "g7e.8xlarge": Instance(5.26824, 32, 256, gpus=1),
    "g7e.12xlarge": Instance(8.28608, 48, 512, gpus=2),
    "g7e.24xlarge": Instance(16.57216, 96, 1024, gpus=4),
    "g7e.48xlarge": Instance(33.14432, 192, 2048, gpus=8),
    # A100
    "p4d.24xlarge": Instance(21.957642, 96, 1152, gpus=8),
    "p4de.24xlarge": Instance(27.44705, 96, 1152, gpus=8),
    # H100
    "p5.4xlarge": Instance(6.88, 16, 256, gpus=1),
    "p5.48xlarge": Instance(55.04, 192, 2048, gpus=8),
    # H200
    "p5en.48xlarge": Instance(63.296, 192, 2048, gpus=8),
    # B200
    "p6-b200.48xlarge": Instance(113.9328, 192, 2048, gpus=8),
    # CPU only
    "c7i.2xlarge": Instance(0.357, 8, 16),
    "c7i.4xlarge": Instance(0.714, 16, 32),
    "c7i.8xlarge": Instance(1.428, 32, 64),
    "c7a.2xlarge": Instance(0.41056, 8, 16),
    "c7a.4xlarge": Instance(0.82112, 16, 32),
    "m7i.2xlarge": Instance(0.4032, 8, 32),
    "m7i.4xlarge": Instance(0.8064, 16, 64),
    "c7g.4xlarge": Instance(0.58, 16, 32),
    "c8g.2xlarge": Instance(0.31904, 8, 16),
    "c8g.4xlarge": Instance(0.63808, 16, 32),
}
