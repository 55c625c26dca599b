"""Shows the `Example:` section of a docstring as code, in the site's API reference."""

import griffe


class ExamplesAsCode(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:  # griffe knows `>>>` only under the heading in the plural.
            obj.docstring.value = obj.docstring.value.replace(
                "Example:\n", "Examples:\n"
            )
