"""Show the docstrings' `>>>` examples as code. Markdown would read them as nested quotations."""

import re

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            example = r"^>>> .*(?:\n.+)*"
            fenced = r"```pycon\n\g<0>\n```"
            obj.docstring.value = re.sub(example, fenced, obj.docstring.value, flags=re.MULTILINE)
