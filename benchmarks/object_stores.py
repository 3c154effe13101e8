"""Requests and speed on an S3 server that adds 20 ms to each request, and writes from a cluster.

The server is moto's, on loopback and in this process. Each epoch runs in a fresh process, and
reads a float32 column of 2,048 features and its labels in batches of 256. The
share of zeros sets how well the features compress. An MB is 2**20 bytes as the server sent them.
moto copies a whole shard to answer any request and shares the cores with the reader, so the speeds
are a floor; the request counts do not depend on the machine.

The second table writes a random dask array to a local folder, without a client and then with a
LocalCluster of two worker processes, and gives the CPU time and added memory of the caller.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import MB, in_fresh_process, machine, measure, print_table

import featurestore as fst

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from s3_server import S3Server

WIDTH = 2048


def batches(rows, zeros):
    rng = np.random.default_rng(0)
    for start in range(0, rows, 1024):
        x = rng.standard_normal((1024, WIDTH), "float32")
        x[rng.random(x.shape, "float32") < zeros] = 0
        yield {"x": x, "y": np.arange(start, start + 1024)}


def epoch(url, options, cache_dir, memory, number):
    store = fst.open(url, storage_options=options, cache_dir=cache_dir)
    with measure() as result:
        passing = store.batches(256, shuffle=True, seed=0, epoch=number, memory=memory)
        seen = [batch["y"] for batch in passing]
    assert np.array_equal(np.sort(np.concatenate(seen)), np.arange(len(store)))
    return result


def read_rows(server, rows, zeros):
    url = f"{server.new_bucket()}/store.zarr"
    fst.write(url, batches(rows, zeros), storage_options=server.options, progress=False)
    raw = rows * WIDTH * 4
    ratio = raw / server.fs.du(url)
    with tempfile.TemporaryDirectory() as cache:
        runs = [("none", None, "256MB"), ("empty", cache, "256MB"), ("full", cache, "256MB")]
        # Here a window of the default size holds too few stored bytes for runs of full length.
        runs += [("none", None, "512MB")] * (ratio > 7)
        for number, (label, cache_dir, memory) in enumerate(runs):
            server.reset()
            server.delay = 0.02
            result = in_fresh_process(epoch, url, server.options, cache_dir, memory, number)
            data = [seen for seen in server.seen if seen.is_data]
            sent = sum(seen.size for seen in data) / MB
            yield (
                f"{ratio:.1f}x",
                memory,
                label,
                len(data),
                f"{len(data) / sent:.2f}" if data else "0",
                "0" if label == "full" else "at most 1",
                f"{raw / MB / result.seconds:.0f}",
                f"{result.added_mb:.0f}",
            )
    server.reset()
    server.fs.rm(url, recursive=True)


def write(rows, workers):
    import dask.array as da
    import distributed

    x = da.random.default_rng(0).random((rows, WIDTH), "float32", chunks=(2048, WIDTH))
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        if workers:
            cluster = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                worker_dashboard_address="127.0.0.1:0",
            )
            stack.enter_context(distributed.Client(stack.enter_context(cluster)))
        fst.write(f"{folder}/warm-up", x[:10], progress=False)
        cpu = time.process_time()
        with measure() as result:
            fst.write(f"{folder}/store", da.maximum(x - 0.6, 0), progress=False)
        cpu = time.process_time() - cpu
    speed = x.nbytes / MB / result.seconds
    return workers or "no client", f"{speed:.0f}", f"{cpu:.1f}", f"{result.added_mb:.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    quick = parser.parse_args().quick
    rows = 2048 if quick else 65_536
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    print(f"{machine()}. {rows * WIDTH * 4 // MB} MB of features.\n")
    server = S3Server()
    try:
        shares = (0.61,) if quick else (0, 0.61, 0.93)
        table = [row for zeros in shares for row in read_rows(server, rows, zeros)]
    finally:
        server.close()
    header = ["Compression", "`memory`", "Cache", "Data requests", "Requests per MB", "Target"]
    print_table([*header, "Decoded MB/s", "Added memory, MB"], table)
    print_table(
        ["Workers", "Written MB/s", "Caller's CPU, s", "Caller's added memory, MB"],
        [in_fresh_process(write, rows, workers) for workers in (0, 2)],
    )


if __name__ == "__main__":
    main()
