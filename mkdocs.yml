site_name: optfactory
site_description: One optimizer spec, the same update on every framework.
theme:
  name: readthedocs
exclude_docs: |
  *.py
  __pycache__/
markdown_extensions:
  - tables
  - toc:
      permalink: true
  # Plain Markdown's fences do not take a title="...".
  - pymdownx.superfences
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - Using it:
      - drop-in.md
      - choosing.md
      - optimizers.md
      - recipes.md
      - matrix-rules.md
      - wrappers.md
      - evaluating.md
      - gpu.md
      - jax.md
      - keras.md
      - conventions.md
      - catalogs.md
      - cli.md
  - Real training:
      - state.md
      - trainers.md
      - distributed.md
      - precision.md
      - sparse.md
      - memory.md
  - Migrating:
      - from-chainer.md
      - from-optax.md
      - migrating/index.md
      - migrating/espnet.md
      - migrating/huggingface.md
      - migrating/deepspeed.md
      - migrating/timm.md
      - migrating/keras.md
      - migrating/class-paths.md
  - Reference:
      - api.md
      - reference.md
      - reference-schedules.md
      - reference-backends.md
      - reference-conventions.md
      - performance.md
  - Extending it:
      - plugins.md
      - twins.md
      - architecture.md
      - contributing.md
