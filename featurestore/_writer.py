"""`Writer`: what users hold while they append."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

from featurestore._base.progress import progress_bar
from featurestore._errors import ArgumentError, ArgumentTypeError, SchemaError
from featurestore._explore.summary import Summary, writer_summary
from featurestore._storage.local import PathLike
from featurestore._write.alignment import by_index
from featurestore._write.options import WriteOptions
from featurestore._write.transaction import Transaction
from featurestore._write.values import as_columns


class Writer:
    """Appends batches to a store. Get one from `fst.writer`, and use it in a `with` block.

    Rows become durable and visible at a commit: after each shard, within a minute of an append,
    on `commit()` and on closing. Threads may share a writer; processes may not.
    """

    def __init__(self, path: PathLike, options: WriteOptions) -> None:
        self._shared = shared = _Shared(Transaction.begin(path, options), self)
        # A writer that is dropped, or still open at exit, keeps its rows as a file does.
        self._finalizer = weakref.finalize(self, shared.abandon)
        try:
            # Until a clean close, readers can tell that more rows are meant to come.
            shared.transaction.commit()
            bar = progress_bar(
                "Writing",
                None,
                enabled=options.progress,
                initial=self.rows,
                is_done=lambda: shared.transaction.committed.complete,
            )
            self._advance = shared.cleanup.enter_context(bar)
        except BaseException:
            self._abandon()
            raise

    @property
    def committed_rows(self) -> int:
        """The rows that would survive a crash. On opening, this is where to resume."""
        return self._shared.transaction.committed.rows

    @property
    def rows(self) -> int:
        """The rows in the store, with those that are appended but not yet committed."""
        return self._shared.transaction.rows

    def append(self, batch: Any = None, /, **columns: Any) -> None:
        """Append rows to every column, or to none if anything is wrong.

        Give the columns as keywords, or as one dict or DataFrame. Values may be NumPy arrays,
        torch tensors on any device, pandas objects or lists, with rows on the first axis. They are
        copied or written before the call returns, so a buffer can be reused at once.

        The first batch sets the columns. A later one may have another dtype, as long as the
        column holds each of its values exactly.

        Raises
        ------
        SchemaError
            For a missing or extra column, a wrong row shape, unequal lengths or a lossy dtype.
        """
        given = {} if batch is None else as_columns(batch)
        if given is None:
            raise ArgumentTypeError(
                f"append takes named columns, as in append(x=features, y=labels), or one dict or "
                f"DataFrame with distinct column names; it got a {type(batch).__name__}."
            )
        if twice := given.keys() & columns.keys():
            raise SchemaError(f"Column {twice.pop()!r} is given twice. Nothing was appended.")
        aligned = by_index(given | columns)

        def append(transaction: Transaction) -> None:
            before = transaction.rows
            transaction.append(aligned)
            self._shared.start_timer()
            self._advance(transaction.rows - before)
            transaction.commit_if_due()

        self._shared.run(append)

    def commit(self) -> None:
        """Make all rows so far durable and visible. It rewrites each column's last shard."""
        self._shared.run(Transaction.commit)

    def close(self) -> None:
        """Commit, mark the store complete and release it. Closing again does nothing."""
        self._shared.check_caller()
        try:
            self._shared.run(lambda transaction: transaction.closed or transaction.close())
        finally:
            self._abandon()

    def _abandon(self) -> None:
        # The finalizer stays in place until the store is let go, as Ctrl-C may cut this short.
        self._shared.abandon()
        self._finalizer.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        return self._summary().html()

    def _summary(self) -> Summary:
        transaction = self._shared.transaction
        return writer_summary(
            transaction.committed,
            transaction.target.location,
            transaction.rows,
            closed=transaction.closed,
        )

    def __reduce__(self) -> Any:
        raise ArgumentTypeError(
            "A writer cannot be sent to another process. Write one store from each process, and "
            "join them with fst.concat."
        )


class _Shared:
    """A transaction behind a lock, for the user's threads, the timer and the finalizer."""

    def __init__(self, transaction: Transaction, writer: Writer) -> None:
        self.transaction, self.location = transaction, transaction.target.location
        self._writer = weakref.ref(writer)
        # The thread that is inside a call.
        self._caller: int | None = None
        self.cleanup = contextlib.ExitStack()
        self._lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._pid = os.getpid()

    def check_caller(self) -> None:
        if os.getpid() != self._pid:
            raise ArgumentError(
                f"{self.location}: a writer cannot be used in a forked process. Write "
                "one store from each process, and join them with fst.concat."
            )
        if self._caller == threading.get_ident():
            # A commit would publish files that the interrupted call is still writing to.
            raise ArgumentError(
                f"{self.location}: a writer cannot be used from inside one of its own "
                "calls, as by a signal handler. Call sys.exit() there instead: leaving the `with` "
                "block commits the finished appends."
            )

    def run(self, call: Callable[[Transaction], object]) -> None:
        self.check_caller()
        with self._lock:
            try:
                self._caller = threading.get_ident()
                call(self.transaction)
            finally:
                self._caller = None

    def start_timer(self) -> None:
        """Have the rows committed in time even if no other call follows."""
        if self._timer is None:
            self._timer = timer = threading.Timer(
                self.transaction.seconds_to_commit, self._on_timer
            )
            timer.name, timer.daemon = "featurestore-commit", True
            timer.start()

    def _on_timer(self) -> None:
        # Held, so that the garbage collector cannot close the writer in the middle of the commit.
        if (_writer := self._writer()) is None:
            return
        # The transaction remembers a failure, and the user's next call reports it.
        with self._lock, contextlib.suppress(OSError):
            self._timer, transaction = None, self.transaction
            if not transaction.closed and transaction.rows > transaction.committed.rows:
                if transaction.seconds_to_commit > 0:
                    self.start_timer()
                else:
                    transaction.commit()

    def abandon(self) -> None:
        """Commit the finished appends and let go of the store, unless that is done already."""
        if os.getpid() != self._pid:
            return
        with self._lock, self.cleanup:
            timer, self._timer = self._timer, None
            if timer is not None:
                timer.cancel()
            try:
                self._caller = threading.get_ident()
                self.transaction.suspend()
            finally:
                self._caller = None
        if timer is not None and timer.is_alive() and timer is not threading.current_thread():
            timer.join()
