site_name: blockpredict
site_description: Apply a torch model to a microscopy volume far too large for memory.
strict: true
use_directory_urls: false  # so that site/index.html also opens without a server

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  favicon: images/icon.svg
  icon: {logo: material/view-grid}
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light colours}
extra_css: [style.css]

plugins:
  - search: {separator: '[\s\-.,:=()"`/]+'}  # so that `overlap` finds `model.overlap`

# Only what plain Markdown has too.
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/neurons.md
      - tutorials/cells.md
      - tutorials/scan.md
  - Guides:
      - guides/my-net.md
      - guides/nnunet.md
      - guides/my-files.md
      - guides/checking.md
      - guides/segmenting.md
      - guides/cells.md
      - guides/neurons.md
      - guides/many-volumes.md
      - guides/cluster.md
      - guides/faster.md
      - guides/migrating.md
      - guides/troubleshooting.md
  - Reference:
      - reference/config.md
      - reference/commands.md
      - reference/python.md
  - Background:
      - how-it-works.md
      - performance.md
      - architecture.md
