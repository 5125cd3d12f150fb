site_name: aiograd
strict: true
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - promises.md
  - services.md
  - capture.md
  - models.md
  - data.md
  - libraries.md
  - autograd.md
  - func.md
  - distributions.md
  - custom-ops.md
  - numpy.md
  - devices.md
  - distributed.md
  - diagnostics.md
  - pytorch.md
  - performance.md
  - architecture.md
  - api.md
