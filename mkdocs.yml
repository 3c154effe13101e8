site_name: featurestore
# `make docs` lays the pages out here as they are in the repository, so that their links hold.
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.superfences: {relaxed_headers: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "!^(sampler|batch_sampler|collate_fn|prefetch_factor)$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: false
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - README.md
  - Guides:
      - docs/guides/probe.md
      - docs/guides/files.md
      - docs/guides/table.md
      - docs/guides/slides.md
      - docs/guides/tokens.md
      - docs/guides/growing.md
  - Topics:
      - docs/writing.md
      - docs/importing.md
      - docs/tables.md
      - docs/extract.md
      - docs/changing.md
      - docs/reading.md
      - docs/exporting.md
      - docs/explore.md
      - docs/search.md
      - docs/sklearn.md
      - docs/probes.md
      - docs/xgboost.md
      - docs/torch.md
      - docs/fastai.md
      - docs/clusters.md
      - docs/object-stores.md
  - Reference:
      - docs/api/stores.md
      - docs/api/reading.md
      - docs/api/sklearn.md
      - docs/api/xgboost.md
      - docs/api/torch.md
  - Project:
      - docs/guarantees.md
      - docs/systems.md
      - docs/performance.md
      - docs/format.md
      - CHANGELOG.md
      - docs/development.md
