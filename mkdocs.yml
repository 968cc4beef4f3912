site_name: recurl
site_description: Reinforcement learning with memory, on PyTorch and Gymnasium
docs_dir: build/manual  # written by docs/tools/assemble.py
use_directory_urls: false  # so that site/index.html can be read without a server

nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guide.md
      - ppo-defaults.md
      - environments.md
      - own-env.md
      - compiled-envs.md
      - lists.md
      - tasks.md
      - cores.md
      - algorithms.md
      - off-policy.md
      - robots.md
      - tensor-envs.md
      - demonstrations.md
      - logs.md
      - teams.md
      - games.md
      - own-modules.md
      - own-algorithm.md
      - runs.md
      - tuning.md
      - export.md
  - from-stable-baselines3.md
  - Audit:
      - is-my-agent-right.md
      - audit.md
  - architecture.md
  - benchmarks.md
  - results.md
  - formats.md
  - limits.md
  - Reference:
      - reference/agents.md
      - reference/settings.md
      - reference/functions.md
      - reference/cores.md
      - reference/tensors.md
      - reference/subclassing.md
      - reference/tasks.md
      - reference/sb3.md
      - reference/command-line.md
  - changelog.md
  - contributing.md

validation:
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  font: false  # the theme's own come from another host
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: blue grey}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: blue grey}
extra_css: [style.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/tools/docstrings.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            line_length: 80
