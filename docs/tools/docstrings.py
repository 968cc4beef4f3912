"""Adapts the source's plain-text docstrings and comments to the reference's Markdown."""

import re

import griffe

CODE_OR_SECOND_INDEX = re.compile(r"(^ {4}.*|`[^`]*`)|(?<=\])\[", re.MULTILINE)


class PlainDocstrings(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """`size[i][s]` is no link."""
        if obj.docstring:
            obj.docstring.value = CODE_OR_SECOND_INDEX.sub(
                lambda found: found[1] or r"\[", obj.docstring.value
            )

    def on_attribute_instance(self, *, attr, **_):
        """The comment at the end of a field's line stands for its docstring."""
        comment = attr.lines[-1].partition("  # ")[2] if attr.lines else ""
        if comment and not attr.docstring and not comment.startswith(("type:", "noqa")):
            attr.docstring = griffe.Docstring(comment, parent=attr)
