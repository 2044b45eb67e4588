site_name: mcbn-jax
docs_dir: ../docs
site_dir: ../site
use_directory_urls: false
theme:
  name: material
  font: false
nav:
  - index.md
  - predictor.md
  - method.md
  - adapters.md
  - downloaded.md
  - pytorch.md
  - calibration.md
  - conditioning.md
  - shift.md
  - speed.md
  - serving.md
  - results.md
  - shift_results.md
  - when.md
  - api.md
  - reference.md
hooks:
  - reference.py
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options:
            heading_level: 2
            members_order: source
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
