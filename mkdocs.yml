site_name: aiompi
site_description: MPI for asyncio
site_dir: build/site
use_directory_urls: false # so that the pages also open as files
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py] # the home page, the launcher's options and the API reference

theme:
  name: material
  font: false # nothing is fetched from other sites
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.follow]

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      enable_inventory: false
      handlers:
        python:
          options:
            allow_inspection: false # read the source, also of modules that are compiled
            extensions: [docs/hooks.py]
            docstring_style: google
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_"]
            group_by_category: false
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - starting.md
      - mpi4py.md
      - blocking.md
      - point-to-point.md
      - requests.md
      - data.md
      - datatypes.md
      - gpu.md
      - collectives.md
      - communicators.md
      - rma.md
      - files.md
      - darray.md
      - pool.md
      - services.md
      - dask.md
      - dynamic-processes.md
      - faults.md
      - launching.md
      - clusters.md
      - testing.md
      - simulator.md
      - debugging.md
  - Tables:
      - porting.md
      - launcher.md
      - settings.md
      - transports.md
      - libfabric.md
      - limits.md
      - performance.md
  - API reference: []
  - Development:
      - contributing.md
      - architecture.md
