site_name: mcbn-jax
docs_dir: ../docs
site_dir: ../site
use_directory_urls: false
theme:
  name: material
  font: false
nav:
  - index.md
  - Guide:
      - guide/when.md
      - guide/predictor.md
      - guide/neighbors.md
      - guide/data.md
      - guide/likelihoods.md
      - guide/calibration.md
      - guide/conditioning.md
      - guide/joint.md
      - guide/adapters.md
      - guide/pytorch.md
      - guide/downloaded.md
      - guide/shift.md
      - guide/scale.md
      - guide/serving.md
      - guide/onnx.md
  - Reference:
      - reference/api.md
      - reference/full.md
      - reference/method.md
      - reference/models.md
      - reference/limits.md
      - reference/format.md
  - Evidence:
      - evidence/regression.md
      - evidence/classifiers.md
      - evidence/images.md
      - evidence/shift.md
      - evidence/speed.md
not_in_nav: /tables/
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
