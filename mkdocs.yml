site_name: jaxmetrics
site_dir: build/site
exclude_docs: "*.py*"
use_directory_urls: false # So that the built pages also work from disk.

theme: readthedocs

nav:
  - index.md
  - training-loops.md
  - intervals.md
  - benchmarks.md
  - leaderboards.md
  - comparing-models.md
  - metrics.md
  - data.md
  - slices.md
  - curves-and-retrieval.md
  - own-metrics.md
  - design-experiments.md
  - migration.md
  - performance.md
  - limits.md
  - api.md
  - contributing.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight: { use_pygments: false } # The theme highlights code.
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_doctests.py]
            filters: ["!^_"]
            inherited_members: true
            line_length: 80
            members_order: [__all__, source]
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
