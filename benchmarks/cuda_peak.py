"""Trains with the flags of `plait train`, and prints the most MiB of tensors that were on the GPU."""

import sys

import torch

import plait
from plait.configs.loader import config_parser, given

if __name__ == "__main__":
    plait.train(**given(config_parser("train", __doc__).parse_args(sys.argv[1:])))
    print(torch.cuda.max_memory_allocated() / 2**20)
