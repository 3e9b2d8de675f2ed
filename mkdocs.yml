site_name: ds-train
site_description: "DeepSpeed training for vision and multimodal models: the same run on any hardware"
use_directory_urls: false  # So that the built site also opens from a folder.
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: source/
watch: [README.md, CONTRIBUTING.md, CHANGELOG.md, ds_train, data_tools]

theme:
  name: material
  font: false  # Pages load nothing from elsewhere.
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Read the source, and never import it.
            docstring_section_style: list
            docstring_style: google
            docstring_options: {warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true

nav:
  - Home: index.md
  - Start:
      - tutorial.md
      - migrating.md
  - Guides:
      - training.md
      - exact.md
      - replay.md
      - optimizers.md
      - data.md
      - checkpoints.md
      - clusters.md
      - adding-a-task.md
      - models.md
  - Tools:
      - ds-shard.md
      - ds-ckpt.md
  - Tasks:
      - chat.md
      - image-text.md
      - video-text.md
      - masked-image.md
      - touch-align.md
      - video-seg.md
      - polygon.md
  - Python API:
      - api/task.md
      - api/toolkit.md
      - api/using.md
  - Project:
      - architecture.md
      - benchmarks.md
      - contributing.md
      - changelog.md
