"""Readers for tables that are not a single text file: Parquet, Excel, `save_to_disk` folders and folders of texts."""

import csv
import io
import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from biasvec_jax.data.formats import reading
from biasvec_jax.data.formats.columns import SPLITS, Record
from biasvec_jax.errors import BiasVecError, first_line, some

log = logging.getLogger(__name__)

Records = Iterator[tuple[str, Record]]  # Each record with its location in the file, for error messages.


def of_parquet(path: Path) -> Records:
    import pyarrow.parquet

    try:
        metadata = pyarrow.parquet.read_metadata(path)
        reading.check_size(sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups)), path)
        records = pyarrow.parquet.read_table(path).to_pylist()
    except (OSError, pyarrow.ArrowException) as error:
        raise BiasVecError(f"Cannot read {path} as Parquet: {first_line(error)}.") from error
    return ((f"{path}, row {number}", record) for number, record in enumerate(records, start=1))


def workbook_as_csv(path: Path) -> str:
    """Converts an Excel workbook to the CSV text that Excel would save. Raises if several sheets have content."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            reading.check_size(sum(member.file_size for member in archive.infolist()), f"{path}, unpacked,")
        sheets = {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(path, data_only=True).worksheets}
    except BiasVecError:
        raise
    except Exception as error:  # A damaged workbook fails in zipfile, in the XML parser or in openpyxl.
        raise BiasVecError(f"Cannot read {path} as an Excel workbook: {first_line(error)}.") from error
    filled = {name: rows for name, rows in sheets.items() if any(cell is not None for row in rows for cell in row)}
    if len(filled) > 1:
        raise BiasVecError(f"{path} has the sheets {some(filled)}. Save the one to be read as a file of its own.")
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(row for rows in filled.values() for row in rows)
    return text.getvalue()


def of_folder(folder: Path) -> Records:
    """Reads a folder that `datasets` wrote with `save_to_disk`, or else the lines of the folder's text files."""
    return _of_data_set(folder) if is_data_set(folder) else _of_text_files(folder)


def is_data_set(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("state.json", "dataset_dict.json"))


def _of_data_set(folder: Path) -> Records:
    """Reads a saved data set, with class labels as names. Several splits are concatenated, with a `split` column."""
    import datasets

    try:
        loaded = datasets.load_from_disk(str(folder))
    except Exception as error:  # The library's errors have no common base.
        raise BiasVecError(f"Cannot read {folder} as a saved data set: {first_line(error)}.") from error
    splits: dict[str, Any] = loaded if isinstance(loaded, dict) else {"": loaded}
    reading.check_size(sum(split.data.nbytes for split in splits.values()), folder)
    for name, split in splits.items():
        classes = {column: kind.names for column, kind in split.features.items() if hasattr(kind, "names")}
        for number, record in enumerate(split.to_list(), start=1):
            # A label of −1 means that the true label is withheld.
            record |= {column: dict(enumerate(names)).get(record[column]) for column, names in classes.items()}
            yield f"{folder / name}, row {number}", record | ({"split": name} if len(splits) > 1 else {})


def _of_text_files(folder: Path) -> Records:
    """Each line of a `.txt` file is a text. Subfolders such as `train/positive/` give its `split` and `label`."""
    visible = [
        path
        for path in sorted(folder.rglob("*"))
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    paths = [path for path in visible if reading.format_of(path) == ".txt"]
    if not paths:
        raise BiasVecError(f"The folder {folder} holds no .txt file, and no data set that `save_to_disk` wrote.")
    if others := [path.name for path in visible if reading.format_of(path) != ".txt"]:
        log.warning("Only the .txt files of %s are read, and not %s.", folder, some(others))
    size = 0
    for path in paths:
        text, subfolders = reading.read_text(path), path.relative_to(folder).parts[:-1]
        reading.check_size(size := size + len(text), folder)
        columns = {}
        if subfolders and subfolders[0].lower() in SPLITS:
            columns["split"], subfolders = subfolders[0], subfolders[1:]
        columns |= {"label": "/".join(subfolders)} if subfolders else {}
        for number, line in enumerate(text.split("\n"), start=1):
            if line.strip():
                yield f"{path}, line {number}", {"text": line} | columns
