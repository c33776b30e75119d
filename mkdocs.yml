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
  - Start:
      - Overview: index.md
      - tutorial.md
      - drop-in.md
  - Everyday use:
      - optimizers.md
      - recipes.md
      - groups.md
      - state.md
      - cli.md
  - Optimizers:
      - choosing.md
      - matrix-rules.md
      - schedule-free.md
      - wrappers.md
      - evaluating.md
      - slots.md
      - conventions.md
      - catalogs.md
  - Frameworks:
      - PyTorch trainers: trainers.md
      - jax.md
      - keras.md
  - Large models:
      - gpu.md
      - distributed.md
      - memory.md
      - precision.md
      - sparse.md
  - Migrating:
      - migrating/index.md
      - migrating/huggingface.md
      - migrating/class-paths.md
      - migrating/deepspeed.md
      - migrating/timm.md
      - migrating/keras.md
      - migrating/espnet.md
      - from-optax.md
      - from-chainer.md
  - Reference:
      - api.md
      - reference.md
      - reference-schedules.md
      - reference-backends.md
      - reference-conventions.md
      - state-format.md
      - performance.md
  - Extending:
      - plugins.md
      - twins.md
      - architecture.md
      - contributing.md
