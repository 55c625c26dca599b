site_name: faketools
site_description: Test multi-device JAX on one CPU.
use_directory_urls: false # So that the built site opens from the disk.
docs_dir: build/docs # scripts/docs gathers the pages there.

theme:
  font: false # The site loads nothing from other hosts.
  palette:
    primary: teal
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search:
      separator: '[\s\-.,()_]+' # A part of a name finds the name.
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            show_overloads: false
            docstring_section_style: list
            filters: ["!^_"]
            extensions: [scripts/docstring_examples.py]

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - Which fake to use: fakes.md
      - From symptom to check: symptoms.md
  - Test the numbers:
      - Meshes at production size: mesh.md
      - Collectives: collectives.md
      - An accelerator's precision: precision.md
      - Several hosts: hosts.md
      - Colocated Python: colocated.md
  - Debug:
      - One replica at a time: lockstep.md
      - Assertions in compiled code: chexify.md
  - Check the program:
      - Shapes, trees and values: assertions.md
      - Shardings and replicas: sharding.md
      - Collectives, donation and recompiles: programs.md
      - Does it fit on the pod?: pod.md
      - Layouts: layouts.md
      - Executables and the cache: executables.md
  - Write a suite:
      - pytest, absl and scripts: pytest.md
      - Variants: variants.md
      - Dataclasses and types: dataclass.md
  - Come from chex:
      - Replacing chex everywhere: replace-chex.md
      - What differs: chex.md
      - Other libraries' suites: chex-suites.md
  - Look up:
      - API reference: reference.md
      - Supported versions: support.md
      - Differences from real devices: fidelity.md
      - Performance: performance.md
  - Contribute:
      - Contributing: contributing.md
      - Architecture: architecture.md
