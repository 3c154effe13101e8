import multiprocessing
import os
import pickle
import socket
import traceback

import pytest
import torch
import torch.distributed as dist


@pytest.fixture(autouse=True, scope="module")
def one_torch_thread():
    """A forked rank would hang in an OpenMP pool that its parent has used."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def new_children():
    """List the live processes that this test has started.

    Those of earlier tests, such as joblib's idle workers, may end at any moment.
    """
    before = set(multiprocessing.active_children())
    return lambda: set(multiprocessing.active_children()) - before


def run_rank(work, environment, group, listener, result):
    os.environ.update(environment)
    rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    try:
        if not rank:
            # torchrun's agent serves this store. Left to itself it would listen on every address.
            port = int(environment["MASTER_PORT"])
            # In older releases of torch, only the server without libuv takes a socket.
            options = {"wait_for_workers": False, "master_listen_fd": listener, "use_libuv": False}
            server = dist.TCPStore("127.0.0.1", port, None, True, **options)
        if group:
            dist.init_process_group("gloo")
        outcome = work(rank)
        # No rank leaves, and takes its sockets along, while another still needs them.
        store = dist.TCPStore("127.0.0.1", int(environment["MASTER_PORT"]))
        store.set(f"done {rank}", "")
        store.wait([f"done {other}" for other in range(size)])
        store.set(f"left {rank}", "") if rank else server.wait(
            [f"left {r}" for r in range(1, size)]
        )
        result.write_bytes(pickle.dumps(outcome))
    except BaseException:
        traceback.print_exc()
        os._exit(1)


@pytest.fixture
def on_ranks(tmp_path_factory):
    """Call `work(rank)` in real processes, set up as torchrun does, and return the results."""

    def run(size, work, *, group=True):
        folder = tmp_path_factory.mktemp("ranks")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            environment = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(listener.getsockname()[1]),
                "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
                # Else accelerate undoes `one_torch_thread` for a lone rank.
                "OMP_NUM_THREADS": "1",
                "TORCHELASTIC_USE_AGENT_STORE": "True",
                "WORLD_SIZE": str(size),
            }
            ranks = [
                multiprocessing.get_context("fork").Process(
                    target=run_rank,
                    args=(
                        work,
                        environment | {"RANK": str(rank)},
                        group,
                        listener.fileno(),
                        folder / str(rank),
                    ),
                )
                for rank in range(size)
            ]
            try:
                for process in ranks:
                    process.start()
                for process in ranks:
                    process.join(120)
                    assert process.exitcode == 0
            finally:
                for process in ranks:
                    process.kill()
                    process.join()
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]

    return run
