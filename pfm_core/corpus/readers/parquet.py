"""Parquet, of which a span is some row groups."""

from typing import IO

from pfm_core import storage
from pfm_core.corpus.readers.reader import Options, Records, Span, Unreadable
from pfm_core.corpus.readers.streams import Damaged, refuse_bomb
from pfm_core.files import File


def read(content: IO[bytes], span: Span, options: Options) -> Records:
    import pyarrow as pa
    import pyarrow.parquet as pq

    damage = (pa.ArrowInvalid, UnicodeDecodeError, OSError)  # the last for a corrupt page
    try:
        table = pq.ParquetFile(content)
    except damage as error:
        raise Damaged(error) from None
    first = span.first
    for index in range(table.num_row_groups)[span.start : span.stop]:
        group, number = table.metadata.row_group(index), first
        refuse_bomb(span.file, span.file.size, group.total_byte_size)
        first += group.num_rows
        try:
            for batch in table.iter_batches(1024, [index], use_threads=False):
                yield from enumerate(batch.to_pylist(), number)
                number += len(batch)
        except damage as error:
            lost = Unreadable(f"its row group is damaged ({str(error).splitlines()[0]})")
            yield from ((row, lost) for row in range(number, first))


def cut(file: File, size: int) -> list[Span]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with storage.open_file(file.url) as content:
        try:
            metadata = pq.read_metadata(content)
        except (pa.ArrowInvalid, OSError):
            return [Span(file)]  # it is compressed, or reading it will report the damage
    spans, start, first, rows, filled = [], 0, 1, 0, 0
    for stop in range(1, metadata.num_row_groups + 1):
        group = metadata.row_group(stop - 1)
        rows, filled = rows + group.num_rows, filled + group.total_byte_size
        if filled >= size or stop == metadata.num_row_groups:
            spans.append(Span(file, start, stop, first))
            start, first, filled = stop, rows + 1, 0
    return spans
