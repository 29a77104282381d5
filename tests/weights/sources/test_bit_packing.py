import numpy as np
import torch

from prequantized import words
from warmline.weights.sources.safetensors.bit_packing import take_codes


def test_taking_packed_codes_equals_packing_the_taken_codes(any_seed):
    random = np.random.default_rng(any_seed)
    for bits in (2, 3, 4, 8):
        codes = torch.tensor(random.integers(2**bits, size=random.integers(1, 150, 2)))
        order = random.permutation(codes.shape[1]).astype(np.int32)
        taken = take_codes(words(codes, bits).numpy().view(np.uint8), order, bits)
        expected = words(codes[:, order], bits).numpy().view(np.uint8)
        size = -(-codes.shape[1] * bits // 8)
        np.testing.assert_array_equal(taken[:, :size], expected[:, :size])
