site_name: fastladder
site_description: The Hubble constant from the distance ladder, on fast Numba kernels
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - Tutorials:
      - A first fit: tutorials/first_fit.md
      - Your own Cepheids: tutorials/own_cepheids.md
      - A new term, its evidence and a scan: tutorials/new_term.md
      - Cosmology with Pantheon+: tutorials/pantheon_plus.md
      - A null test on a cluster: tutorials/cluster.md
  - Data and results:
      - Data: data.md
      - File formats: files.md
      - Results: results.md
  - Ladders:
      - Recipes: recipes.md
      - Your own physics: physics.md
      - The expansion history: cosmology.md
      - Host selection and two rungs: hosts.md
      - The distance network: network.md
      - What if: what_if.md
  - Inference and tests:
      - Comparing models: comparison.md
      - Separated modes: modes.md
      - Mocks and null tests: mocks.md
      - Scans: scans.md
      - Long runs and clusters: clusters.md
      - Other samplers: samplers.md
  - Other probes:
      - Type II-P supernovae: type2.md
      - Type II-P spectra and light curves: type2-spectra.md
      - Checking a Type II-P fit: type2-checks.md
      - Lenses and BAO: cosmography.md
  - Reference:
      - Glossary: glossary.md
      - Troubleshooting: troubleshooting.md
      - Methods: methods.md
      - Robust supernovae: robust_supernovae.md
      - Validation: validation.md
      - API: api.md
      - Performance: performance.md
      - Limits: limits.md
  - Development:
      - Architecture: architecture.md
      - Extending: extending.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: numpy
            docstring_options: {warnings: false}
            merge_init_into_class: true
            show_root_heading: false
            show_root_toc_entry: false
            show_source: false
            heading_level: 3
