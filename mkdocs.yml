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
