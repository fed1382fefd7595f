site_name: Resolvent
site_description: Fast inverse problems and sparse learning, with a true statement of what is guaranteed
# Links name files, so that the site can be read without a server.
use_directory_urls: false
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/reference.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
  palette:
    primary: blue grey
extra_css: [wide.css]

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            # docs/reference.py selects the members of each class.
            extensions: [docs/reference.py:DocstringExtension]
            docstring_style: numpy
            docstring_section_style: list
            group_by_category: false
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Quick start: index.md
  - Tutorial: tutorial.md
  - gallery.md
  - Coming from other libraries: coming-from.md
  - Images:
      - Imaging tasks: imaging.md
      - Learned priors: plug-and-play.md
      - Denoisers and training: denoisers.md
      - CT: ct.md
      - MRI: mri.md
      - files.md
  - Learning:
      - learning.md
      - robust.md
      - sparsifying.md
  - Your own problem:
      - solving.md
      - operators.md
      - methods.md
      - guarantees.md
      - certificates.md
      - Fixed points: fixed-points.md
      - mismatch.md
      - extending.md
      - own-scheme.md
  - Devices and scale:
      - devices.md
      - gradients.md
      - scale-out.md
      - checkpoints.md
  - Figures:
      - benchmarks.md
      - Published results: published.md
  - Reference:
      - api.md
      - API of the subpackages: api-subpackages.md
      - commands.md
      - installing.md
      - architecture.md
