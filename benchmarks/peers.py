"""The stores that `speed.py` compares, each driven as an expert would drive it.

A peer writes `x` with the codec that featurestore chose, and yields a shuffled epoch of batches.
Compressed peers read windows of random chunks, of the size that featurestore uses, with the next
window read in the background. They keep their labels in memory and have no checksums, which both
favour them.
"""

import concurrent.futures
import multiprocessing
import os
from multiprocessing import shared_memory

import numpy as np

import featurestore as fst

BATCH = 256
MEMORY = 256 << 20
SHARD_BYTES = 64 << 20
CORES = len(os.sched_getaffinity(0))


class Peer:
    """`codec` is featurestore's codec for the data, and `chunk_rows` divides the number of rows."""

    # Other ways to read the same files. The quickest is used.
    ways = (None,)
    # Peers with the same name here read the same files, which are written once.
    files = "zarr-{chunk_rows}"

    def __init__(self, folder, x, y, codec, chunk_rows):
        self.path = f"{folder}/{self.files.format(chunk_rows=chunk_rows)}"
        self.shape, self.y, self.codec, self.chunk_rows = x.shape, y, codec, chunk_rows
        self.window_rows = max(MEMORY // 3 // x[0].nbytes // chunk_rows, 1) * chunk_rows
        self.way = self.ways[0]
        if not os.path.exists(self.path):
            self.write(x)

    def write(self, x):
        """A sharded Zarr array, which TensorStore writes soonest."""
        import tensorstore

        codecs = [{"name": "bytes", "configuration": {"endian": "little"}}, *self.codec.to_json(4)]
        sharding = {"chunk_shape": [self.chunk_rows, x.shape[1]], "codecs": codecs}
        grid = {"chunk_shape": [self.shard_rows, x.shape[1]]}
        metadata = {
            "shape": list(x.shape),
            "data_type": "float32",
            "chunk_grid": {"name": "regular", "configuration": grid},
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }
        array = tensorstore.open({**self.spec(), "metadata": metadata}, create=True).result()
        array.write(x, can_reference_source_data_indefinitely=True).result()

    def spec(self):
        return {"driver": "zarr3", "kvstore": {"driver": "file", "path": self.path}}

    def epoch(self, seed):
        rng = np.random.default_rng(seed)
        starts = rng.permutation(self.shape[0] // self.chunk_rows) * self.chunk_rows
        step = self.window_rows // self.chunk_rows
        windows = [np.sort(starts[i : i + step]) for i in range(0, len(starts), step)]
        read = self.reader()

        def load(number):
            rows = (windows[number][:, None] + np.arange(self.chunk_rows)).ravel()
            return read(windows[number], rows, number), self.y[rows]

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            ahead = pool.submit(load, 0)
            for number in range(len(windows)):
                x, y = ahead.result()
                if number + 1 < len(windows):
                    ahead = pool.submit(load, number + 1)
                yield from in_batches(x, y, rng)

    def close(self):
        pass

    @property
    def shard_rows(self):
        rows = SHARD_BYTES // (4 * self.shape[1])
        return max(1 << (rows.bit_length() - 1), self.chunk_rows)


def in_batches(x, y, rng):
    order = rng.permutation(len(x))
    for start in range(0, len(x), BATCH):
        rows = order[start : start + BATCH]
        yield x.take(rows, axis=0, mode="clip"), y[rows]


class Ours:
    def __init__(self, folder, x, y, compression, precision=None):
        self.path = f"{folder}/ours"
        options = {"compression": {"x": compression}, "precision": {"x": precision}}
        fst.write(self.path, {"x": x, "y": y}, progress=False, **options)

    def epoch(self, seed):
        for batch in fst.open(self.path).batches(BATCH, shuffle=True, seed=seed, memory=MEMORY):
            yield batch["x"], batch["y"]


class Memmap(Peer):
    """Uncompressed, on one thread, with a full shuffle."""

    files = "memmap"

    def write(self, x):
        os.mkdir(self.path)
        x.tofile(f"{self.path}/x")
        self.dtype = x.dtype

    def epoch(self, seed):
        x = np.asarray(np.memmap(f"{self.path}/x", self.dtype, "r", shape=self.shape))
        return in_batches(x, self.y, np.random.default_rng(seed))


class BFloat16Memmap(Memmap):
    """Two bytes a value. Each batch is widened to float32, as ours are."""

    def write(self, x):
        super().write((x.view(np.uint32) >> 16).astype(np.uint16))

    def epoch(self, seed):
        for halves, y in super().epoch(seed):
            yield np.left_shift(halves, 16, dtype=np.uint32).view(np.float32), y


class TensorStore(Peer):
    ways = ("slices", "index", "batches")

    def open(self):
        import tensorstore

        return tensorstore.open(self.spec(), read=True).result()

    def epoch(self, seed):
        if self.way != "batches" or self.chunk_rows > 1:
            yield from super().epoch(seed)
            return
        # Where a chunk is one row, batches can be read directly, a few at a time.
        array, order = self.open(), np.random.default_rng(seed).permutation(self.shape[0])
        pending = []
        for start in range(0, len(order), BATCH):
            rows = order[start : start + BATCH]
            pending.append((array[rows].read(), self.y[rows]))
            if len(pending) > 2:
                future, y = pending.pop(0)
                yield future.result(), y
        yield from ((future.result(), y) for future, y in pending)

    def reader(self):
        import tensorstore

        array = self.open()

        def read(starts, rows, number):
            if self.way != "slices":
                return array[rows].read().result()
            parts = [array[start : start + self.chunk_rows] for start in starts.tolist()]
            return tensorstore.concat(parts, 0).read().result()

        return read


class Zarr(Peer):
    pipeline = "BatchedCodecPipeline"

    def reader(self):
        import zarr

        with zarr.config.set({"codec_pipeline.path": f"zarr.core.codec_pipeline.{self.pipeline}"}):
            array = zarr.open_array(self.path, mode="r")
        return lambda starts, rows, number: array.oindex[rows]


class FusedZarr(Zarr):
    pipeline = "FusedCodecPipeline"


class Zarrista(Peer):
    """It reads a chunk at a time, so threads fill a window, and share a cache of shard indices."""

    def reader(self):
        import zarrista

        array = zarrista.Array.open(zarrista.store.FilesystemStore(self.path))
        indices, size = array.shard_cache(), self.chunk_rows
        windows = [np.empty((self.window_rows, self.shape[1]), np.float32) for _ in range(2)]

        def read(starts, rows, number):
            window = windows[number % 2][: len(rows)]

            def fill(places):
                for at in places.tolist():
                    chunk = array.retrieve_subchunk(
                        [int(starts[at]) // size, 0], shard_cache=indices, concurrent_target=1
                    )
                    window[at * size : (at + 1) * size] = chunk.to_numpy()

            with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
                list(pool.map(fill, np.array_split(np.arange(len(starts)), 4 * CORES)))
            return window

        return read


class Annbatch(Peer):
    """With the zarrs codec pipeline, as its documentation advises."""

    def epoch(self, seed):
        import annbatch
        import zarr

        with zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"}):
            group = max(BATCH // self.chunk_rows, 1)
            chunks = max(self.window_rows // self.chunk_rows // group, 1) * group
            loader = annbatch.Loader(
                batch_size=BATCH,
                chunk_size=self.chunk_rows,
                preload_nchunks=chunks,
                shuffle=True,
                return_index=True,
                rng=np.random.default_rng(seed),
            ).add_dataset(zarr.open_array(self.path, mode="r"))
            for batch in loader:
                yield batch["X"], self.y[batch["index"]]


def arrow_rows(x):
    import pyarrow as pa

    return pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])


def from_arrow(column, width):
    """Return a column of lists, or of each row's bytes, as one array."""
    parts = [
        chunk.flatten().to_numpy()
        if hasattr(chunk, "flatten")
        else np.frombuffer(
            chunk.buffers()[2], np.float32, len(chunk) * width, 4 * chunk.offset * width
        )
        for chunk in column.chunks
    ]
    return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(-1, width)


class Lance(Peer):
    """Lance compresses rows of this size only as binary values, and only with zstd.

    So it has zstd in the LZ4 cases too. It chooses its own pages, and `chunk_rows` is only the
    length of the runs that are read.
    """

    files = "lance"

    def write(self, x):
        import lance
        import pyarrow as pa

        table = pa.table({"x": arrow_rows(x)})
        if not self.codec.is_raw:
            buffers = [None, pa.py_buffer(np.arange(len(x) + 1) * x[0].nbytes), pa.py_buffer(x)]
            column = pa.Array.from_buffers(pa.large_binary(), len(x), buffers)
            field = pa.field("x", column.type, metadata={"lance-encoding:compression": "zstd"})
            table = pa.table([column], schema=pa.schema([field]))
        lance.write_dataset(table, self.path, data_storage_version="2.2")

    def reader(self):
        import lance

        dataset = lance.dataset(self.path)
        return lambda starts, rows, number: from_arrow(dataset.take(rows)["x"], self.shape[1])


class H5py(Peer):
    """h5py holds a global lock, so a process for each core fills a window in shared memory."""

    files = "hdf5-{chunk_rows}"

    def __init__(self, folder, x, *arguments):
        super().__init__(folder, x, *arguments)
        size = self.window_rows * x[0].nbytes
        self.windows = [shared_memory.SharedMemory(create=True, size=size) for _ in range(2)]
        self.pool = multiprocessing.get_context("spawn").Pool(CORES)

    def write(self, x):
        import h5py
        import hdf5plugin

        codec, options = self.codec, {}
        if str(codec) == "zstd":
            options = hdf5plugin.Zstd(clevel=1)
        elif not codec.is_raw:
            blosc = codec.to_json(4)[0]["configuration"]
            shuffle = ("noshuffle", "shuffle", "bitshuffle").index(codec.shuffle)
            options = hdf5plugin.Blosc(blosc["cname"], blosc["clevel"], shuffle)
        os.mkdir(self.path)
        with h5py.File(f"{self.path}/x.h5", "w") as file:
            file.create_dataset("x", data=x, chunks=(self.chunk_rows, x.shape[1]), **options)

    def reader(self):
        def read(starts, rows, number):
            window, shape = self.windows[number % 2], (len(rows), self.shape[1])
            pairs = np.c_[starts, np.arange(len(starts)) * self.chunk_rows]
            jobs = np.array_split(pairs, 4 * CORES)
            common = (self.path, window.name, shape, self.chunk_rows)
            self.pool.starmap(fill_from_hdf5, [(*common, job.tolist()) for job in jobs])
            return np.ndarray(shape, np.float32, window.buf)

        return read

    def close(self):
        self.pool.terminate()
        for window in self.windows:
            window.unlink()


_attached = {}


def fill_from_hdf5(path, memory_name, shape, chunk_rows, pairs):
    import h5py
    import hdf5plugin  # noqa: F401

    if memory_name not in _attached:
        _attached[memory_name] = shared_memory.SharedMemory(memory_name)
    out = np.ndarray(shape, np.float32, _attached[memory_name].buf)
    with h5py.File(f"{path}/x.h5", rdcc_nbytes=0) as file:
        dataset = file["x"]
        for start, at in pairs:
            out[at : at + chunk_rows] = dataset[start : start + chunk_rows]


class Datasets(Peer):
    """Hugging Face's compressed form: streamed Parquet files, in random order, one to a core."""

    FILES = 32
    files = "parquet-{chunk_rows}"

    def __init__(self, *arguments):
        super().__init__(*arguments)
        os.environ["HF_HUB_OFFLINE"] = "1"
        import datasets

        files = [f"{self.path}/{number}.parquet" for number in range(self.FILES)]
        self.stream = datasets.IterableDataset.from_parquet(files).with_format("arrow")

    def write(self, x):
        import pyarrow.parquet

        os.mkdir(self.path)
        parts = zip(np.array_split(x, self.FILES), np.array_split(self.y, self.FILES), strict=True)
        for number, (rows, y) in enumerate(parts):
            pyarrow.parquet.write_table(
                pyarrow.table({"x": arrow_rows(rows), "y": y}),
                f"{self.path}/{number}.parquet",
                row_group_size=16 * self.chunk_rows,
                compression=self.codec.compressor,
                use_dictionary=False,
                write_statistics=False,
            )

    def epoch(self, seed):
        import pyarrow as pa

        rng = np.random.default_rng(seed)
        files = max(self.window_rows * self.FILES // self.shape[0], 1)

        def load(number):
            return pa.concat_tables(self.stream.shard(self.FILES, number).iter(1 << 30))

        order = rng.permutation(self.FILES).tolist()
        with concurrent.futures.ThreadPoolExecutor(CORES) as pool:
            ahead = [pool.submit(load, number) for number in order[:files]]
            for start in range(files, self.FILES + files, files):
                table = pa.concat_tables(future.result() for future in ahead)
                ahead = [pool.submit(load, number) for number in order[start : start + files]]
                x = from_arrow(table["x"], self.shape[1])
                yield from in_batches(x, table["y"].to_numpy(), rng)


COMPRESSED = {
    "TensorStore": TensorStore,
    "zarr-python": Zarr,
    "zarr, fused": FusedZarr,
    "zarrista": Zarrista,
    "annbatch": Annbatch,
    "Lance": Lance,
    "h5py": H5py,
    "HF datasets": Datasets,
}
