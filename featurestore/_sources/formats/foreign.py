"""Files that are sound, but in a format that is not imported, and what to do with each."""

import re

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".tif", ".tiff", ".webp", ".bmp")
THROUGH_A_DATASET = (
    "go through a torch Dataset that decodes them: pass it to fst.write to store their values, or "
    "to fst.torch.extract to store a model's features"
)

# By a pattern for the first bytes. The text continues the file's name.
_KNOWN = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the data. Fetch it with: git lfs pull",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0"
    rb"|....ftyp(heic|avif)": f"is an image. Images {THROUGH_A_DATASET}",
    rb"RIFF....(WAVE|AVI )|fLaC|OggS|ID3[\2-\4]|\xff[\xfb\xf3]|....ftyp|\x1a\x45\xdf\xa3": (
        f"is sound or video. Such files {THROUGH_A_DATASET}"
    ),
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x5d\0\0|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18": (
        "is compressed as a whole. Decompress it first; or pass fst.write what its own library "
        "reads, such as pandas.read_csv(path, chunksize=10_000) or joblib.load(path)"
    ),
    rb"ARROW1|FEA1": (
        "is an Arrow or Feather file. Pass pyarrow.dataset.dataset(path, format='arrow') to "
        "fst.write"
    ),
    rb"\xff\xff\xff\xff": "is an Arrow stream. Pass pyarrow.ipc.open_stream(path) to fst.write",
    rb"SQLite format 3": (
        "is a database. Pass pandas.read_sql(query, connection, chunksize=10_000) to fst.write"
    ),
    rb'(\xef\xbb\xbf)?\s*(\[\s*)?(\{\s*"|\[\s*[-0-9])': (
        "is JSON. Pass pyarrow.json.open_json(path) to fst.write if it has a row on each line, "
        "and otherwise pandas.read_json(path)"
    ),
    rb"[0-9]+ [0-9]+\n\S+ [^\n]*[\0-\x08\x80-\xff]": (
        "seems to be in the binary format of word2vec. Save it with binary=False"
    ),
}


def advice(head: bytes) -> str | None:
    return next((text for start, text in _KNOWN.items() if re.match(start, head, re.DOTALL)), None)
