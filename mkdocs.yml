site_name: hybridsde
site_description: Learn stochastic differential equations from measured time series.
use_directory_urls: false  # so that site/index.html also opens as a file
hooks: [scripts/site.py]
extra_css: [site.css]
watch: [README.md, CHANGELOG.md]

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # The docstrings describe several arguments on one line, and leave their types to the signature.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 110
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

validation:
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn
not_in_nav: examples/*

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Find an equation:
          - Reading data: data.md
          - Fitting: fitting.md
          - Laws beyond polynomials: laws.md
          - Your own physics: physics.md
          - Unknown functions: functions.md
          - A neural residual: residual.md
      - Describe the experiment:
          - Rough data: rough-data.md
          - Instruments: observations.md
          - Experiments: experiments.md
          - Noise laws: noise.md
          - Particles: particles.md
          - Jumps and memory: jumps-and-memory.md
          - Many channels: latent.md
      - Use the result:
          - Checking a fit: trust.md
          - Forecasts: forecasting.md
          - Free runs: free-runs.md
          - Numbers for a paper: analysis.md
          - The posterior: posterior.md
      - Work with other tools:
          - The command line: command-line.md
          - Training: training.md
          - Your own Trainer: lightning.md
          - Large data and searches: scale.md
          - From PySINDy or torchsde: migrating.md
  - Gallery: gallery.md
  - Reference:
      - reference.md
      - api.md
      - files.md
      - findings.md
      - Training: trainer.md
      - commands.md
      - limits.md
      - Changelog: changelog.md
      - development.md
  - Methods and evidence:
      - methods.md
      - benchmarks.md
      - validation.md
      - reproductions.md
      - Works cited: bibliography.md
