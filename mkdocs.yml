site_name: expfam_jax
site_description: Exponential families on JAX, from their statistics and support alone
strict: true
theme:
  name: readthedocs
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            filters: ["!^_"]
            members_order: source
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
nav:
  - index.md
  - Start:
      - tutorial.md
      - mathematics.md
      - choosing.md
      - statuses.md
      - coming-from.md
  - Models:
      - families.md
      - fitting.md
      - named.md
      - bayes.md
      - regression.md
      - large.md
      - selection.md
      - models.md
  - In practice:
      - formulas.md
      - notebooks.md
      - custom-models.md
      - scaling.md
      - performance.md
      - limits.md
  - Reference:
      - api/families.md
      - api/named.md
      - api/fitting.md
      - api/regression.md
      - api/models.md
      - api/adapters.md
  - contributing.md
