"""Check a bare install, with no extras, from outside the checkout."""

import contextlib
import importlib
import importlib.util
import io
import re
import sys
from functools import partial
from pathlib import Path

import jaxmetrics as jm

package = Path(jm.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert importlib.util.find_spec("sklearn") is None

truth, probability = [0, 0, 1, 1] * 50, [0.1, 0.4, 0.35, 0.8] * 50
auroc = jm.bootstrap_evaluate(probability, truth, "class")["auroc"]
assert 0.6 < auroc["ci_lower"] < 0.75 < auroc["ci_upper"] < 0.9, auroc

needs_extra = {
    "plot": partial(importlib.import_module, "jaxmetrics.plot"),
    "flax": partial(importlib.import_module, "jaxmetrics.nnx"),
    "clu": partial(importlib.import_module, "jaxmetrics.clu"),
    "tables": jm.bootstrap(0, [jm.accuracy], truth, probability).to_pandas,
}
for extra, use in needs_extra.items():
    try:
        use()
    except ImportError as error:
        assert f"[{extra}]" in str(error), error
    else:
        raise AssertionError(f"The {extra} extra was not needed.")

readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
examples = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", readme, re.S)
assert examples and len(examples) == readme.count("```python"), "Each must show its output."
names = {}  # An example may use what the earlier ones define.
for code, shown in examples:
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(code, names)
    assert printed.getvalue() == shown, printed.getvalue()
