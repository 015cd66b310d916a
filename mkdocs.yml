site_name: jaxrl_tabular
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - first-study.md
  - command-line.md
  - gallery.md
  - choosing.md
  - migrating.md
  - Models: [models.md, formats.md, functions.md, afterstates.md, problems.md, planning.md, robust.md, constrained.md, estimation.md]
  - Learning: [learners.md, off-policy.md, own-learners.md, games.md, experience.md, transformations.md]
  - Studies: [sweeps.md, studies.md, metrics.md, statistics.md, plots.md, long-sweeps.md]
  - Inside: [engines.md, performance.md, architecture.md, api.md]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_if_no_docstring: true
            docstring_options: {warn_missing_types: false}
