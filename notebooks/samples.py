"""The data and the pretrained models that the notebooks use.

With FEATURESTORE_TINY=1 they get few rows and small untrained models, and download nothing.
"""

import gzip
import os
from pathlib import Path

import numpy as np
from scipy.io import wavfile

TINY = os.environ.get("FEATURESTORE_TINY") == "1"

CLOTHES = np.array(
    ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Boot"]
)


def _folder(variable, default, package):
    folder = Path(os.environ.get(variable, default))
    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} does not exist. Install the Debian package {package}, or set {variable} to "
            "a folder with the same files."
        )
    return folder


def fashion_mnist(rows):
    """Return 28 x 28 images and their class names, from Zalando Research's Fashion-MNIST."""
    folder = _folder("FASHION_MNIST", "/usr/share/datasets/fashion-mnist", "dataset-fashion-mnist")
    rows = min(rows, 300) if TINY else rows

    def load(name, header, size):
        with gzip.open(folder / f"train-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(header + rows * size), np.uint8, offset=header).copy()

    return load("images-idx3", 16, 784).reshape(-1, 28, 28), CLOTHES[load("labels-idx1", 8, 1)]


def speech():
    """Return 16 kHz recordings by name, from the test data of CMU's PocketSphinx."""
    folder = _folder("SPEECH", "/usr/share/pocketsphinx/test/data", "pocketsphinx-testdata")
    return {
        f"{file.parent.name}-{number}": wavfile.read(file)[1].astype(np.float32)
        for number, file in enumerate(sorted(folder.glob("*/*.wav")))
    }


def _model(name, kind, **tiny):
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if not TINY:
        return transformers.AutoModel.from_pretrained(name).eval()
    torch.manual_seed(0)
    config = getattr(transformers, f"{kind}Config")(**tiny)
    return getattr(transformers, f"{kind}Model")(config).eval()


def resnet50():
    tiny = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 64], "depths": [1] * 4}
    return _model("microsoft/resnet-50", "ResNet", **tiny)


def wav2vec2():
    tiny = {"hidden_size": 48, "num_hidden_layers": 1, "intermediate_size": 48, "conv_dim": [8] * 7}
    return _model("facebook/wav2vec2-base-960h", "Wav2Vec2", **tiny)


def python_manual(rows):
    """Return paragraphs of prose from Python's reference manual, which Python itself ships."""
    from pydoc_data.topics import topics

    blocks = (block for text in topics.values() for block in text.split("\n\n"))
    prose = (" ".join(block.split()) for block in blocks if block[:1].isupper())
    paragraphs = sorted({p for p in prose if 120 < len(p) < 300 and p.count('"') % 2 == 0})
    np.random.default_rng(0).shuffle(paragraphs)
    return paragraphs[: min(rows, 10) if TINY else rows]


def distilgpt2():
    """Return the model and its tokenizer. The small one's tokens are single bytes."""
    import tokenizers
    import transformers

    name = "distilbert/distilgpt2"
    model = _model(name, "GPT2", n_embd=32, n_layer=3, n_head=2, vocab_size=257)
    if TINY:
        alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
        vocabulary = {token: number for number, token in enumerate(alphabet)}
        tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer
