import pyarrow
import pyarrow.parquet
import pytest

from tfexport.data.readers.opening import open_dataset
from tfexport.data.readers.selection import Selection


@pytest.fixture
def read(tmp_path):
    """Saves text, bytes or Parquet rows under a name, and returns the texts that are read."""

    def read(name, content, **selection):
        path = tmp_path / name
        if isinstance(content, list):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(content), path)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_dataset(str(path), Selection(**selection), name) as corpus:
            read.notices = corpus.notices
            return list(corpus.texts)

    return read
