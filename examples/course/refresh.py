"""Run the notebooks, unsolved, and store their outputs: `python examples/course/refresh.py`.

Name some notebooks to refresh only those. They run in an empty folder, so nothing that you have
built in `my_engine` is used. This needs the `test` extra.
"""

import hashlib
import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

COURSE = Path(__file__).resolve().parent
CELL_FILE = re.compile(r"[^\s\"]*ipykernel_\d+[/\\]\d+\.py")
PAGE = "(Run this cell to get the interactive page.)"

# A picture's bytes depend on the fonts and on matplotlib's version. So each is stored with a line
# of text about what it plots, and that is what shows whether it is stale.
DESCRIBE_PICTURES = """
%matplotlib inline

def _describe(figure, printer, cycle):
    import numpy as np

    series = [line.get_ydata() for ax in figure.axes for line in ax.lines]
    series += [[bar.get_height() for bar in bars] for ax in figure.axes for bars in ax.containers]
    series += [image.get_array().data for ax in figure.axes for image in ax.images]
    sizes = ", ".join(f"{np.size(ys)} around {np.median(np.abs(ys)):.2e}" for ys in series)
    printer.text(f"<A picture of these numbers: {sizes}>")

_as_text = get_ipython().display_formatter.formatters["text/plain"]
_as_text.for_type("matplotlib.figure.Figure", _describe)
"""


def execute(notebook, folder):
    """Run a notebook in place, with `folder` as its working directory."""
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [COURSE.parents[1], COURSE]))
    notebook.cells.insert(0, nbformat.v4.new_code_cell(DESCRIBE_PICTURES))
    client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
    client.execute(cwd=folder, env=environment)
    del notebook.cells[0]
    return notebook


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def digest(notebook):
    """Of the code, which changes if a cell is edited and the outputs are not made again."""
    code = "\0".join(cell.source for cell in code_cells(notebook))
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def refreshed(path):
    """The notebook with new outputs, which tell nothing of where it ran."""
    with tempfile.TemporaryDirectory() as folder:
        notebook = execute(nbformat.read(path, as_version=4), folder)
    for count, cell in enumerate(code_cells(notebook), 1):
        cell.execution_count = count
        for output in cell.outputs:
            if "text" in output:
                output.text = CELL_FILE.sub("<cell>", output.text)
            if "execution_count" in output:
                output.execution_count = count
            if "text/html" in output.get("data", {}):  # large, and code hosts run no scripts
                output.data = {"text/plain": PAGE}
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python", "pygments_lexer": "python"},
        "outputs_of": digest(notebook),
    }
    return notebook


if __name__ == "__main__":
    for path in sys.argv[1:] or sorted(COURSE.glob("*.ipynb")):
        nbformat.write(refreshed(path), path)
        print("Refreshed", Path(path).name)
