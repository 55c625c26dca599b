"""Makes pages of the site from the README and CONTRIBUTING.md."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

PAGES = {"README.md": "index.md", "CONTRIBUTING.md": "contributing.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root = Path(config.config_file_path).parent
    for source, page in PAGES.items():
        text = (root / source).read_text().replace("](docs/", "](")
        text = re.sub(
            r"(?<=\]\()\w+\.md", lambda link: PAGES.get(link[0], link[0]), text
        )
        files.append(File.generated(config, page, content=text))
    return files
