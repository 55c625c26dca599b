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
      - Moving from chex: chex.md
  - Test the numbers:
      - Meshes at production size: mesh.md
      - An accelerator's precision: precision.md
      - Hosts and colocated Python: hosts.md
      - Debugging one replica: lockstep.md
  - Check the program:
      - Shapes, values and gradients: assertions.md
      - Shardings and replicas: sharding.md
      - Collectives, donation and recompiles: programs.md
      - Does it fit on the pod?: pod.md
      - Layouts and executables: layouts.md
  - Write a suite:
      - pytest, absl and variants: pytest.md
      - Dataclasses and types: dataclass.md
  - Look up:
      - API reference: reference.md
      - Fidelity and supported versions: fidelity.md
      - Performance: performance.md
      - Changelog: changelog.md
  - Contribute:
      - Contributing: contributing.md
      - Architecture: architecture.md
