"""The global generators that augmentations draw from: torch's, NumPy's and Python's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from featurestore._plan.hashing import derive


@contextmanager
def seeded(*key: object) -> Iterator[None]:
    """Seed the generators from a key, and afterwards put them back as they were."""
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()
    # Asking for CUDA's state would start CUDA. A seed is kept for when it starts.
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    has_cuda = cuda is not None or torch.backends.cuda.is_built()
    try:
        # Seeds of their own: all three are Mersenne Twisters, and could draw the same numbers.
        torch.default_generator.manual_seed(int(derive("torch", *key)))
        np.random.seed(divmod(int(derive("numpy", *key)), 1 << 32))
        random.seed(int(derive("python", *key)))
        if has_cuda:
            torch.cuda.manual_seed(int(derive("cuda", *key)))
        yield
    finally:
        torch.set_rng_state(before[0])
        if cuda is not None:
            torch.cuda.set_rng_state(cuda)
        elif has_cuda:
            torch.cuda.manual_seed(torch.initial_seed())
        np.random.set_state(before[1])
        random.setstate(before[2])
