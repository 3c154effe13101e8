"""Store wav2vec2's frames for clips of different lengths, and check them against a direct pass.

    python examples/wav2vec2_clips.py clips.zarr [recordings/*.wav]

It needs transformers, which downloads `facebook/wav2vec2-base-960h`. Given no WAV files, it makes
up a few chirps. Stop it and run it again, and it resumes.
"""

import argparse

import numpy as np
import torch
from scipy import signal
from scipy.io import wavfile
from transformers import AutoModel

import featurestore as fst

RATE = 16_000


def chirp(seconds):
    time = np.arange(int(seconds * RATE)) / RATE
    return signal.chirp(time, 100, seconds, 3000)


def read_wav(path):
    rate, samples = wavfile.read(path)
    mono = samples.reshape(len(samples), -1).mean(1)
    return signal.resample_poly(mono, RATE, rate)


class Clips(torch.utils.data.Dataset):
    def __init__(self, samples, load):
        self.samples, self.load = samples, load

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, row):
        audio = self.load(self.samples[row])
        audio = (audio - audio.mean()) / np.sqrt(audio.var() + 1e-7)
        return {"input_values": audio.astype(np.float32), "id": str(self.samples[row])}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="where to write the store")
    parser.add_argument("files", nargs="*", help="WAV files")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    model = AutoModel.from_pretrained("facebook/wav2vec2-base-960h")
    clips = Clips(args.files, read_wav) if args.files else Clips([0.6, 1.5, 1.0, 2.2], chirp)
    # Padding would change a clip's frames, so extract runs each clip at its own length.
    store = fst.torch.extract(model, clips, args.path, ragged=["x"], device=args.device)
    print(store, f"Frames in the first clips: {store['x'].lengths[:8].tolist()}", sep="\n")

    tolerance = 1e-3 if args.device == "cpu" else 0.1
    for row in np.unique(np.linspace(0, len(store) - 1, 4).astype(int)):
        with torch.no_grad():
            direct = model.eval()(torch.from_numpy(clips[row]["input_values"])[None])
        error = np.abs(store["x"][row] - direct.last_hidden_state[0].numpy()).max()
        print(f"Clip {store['id'][row]} differs from a direct pass by at most {error:.1e}")
        assert error < tolerance

    frames, lengths = next(iter(fst.torch.loader(store, 4, columns="x", pad=0.0)))
    print(f"A padded batch: {tuple(frames.shape)}, with lengths {lengths.tolist()}")


if __name__ == "__main__":
    main()
