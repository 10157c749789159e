# pre-commit installs these tools with pip, and fetches no other repository.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: [ruff]
        types_or: [python, pyi, jupyter]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: [ruff]
        types_or: [python, pyi, jupyter, markdown]
        require_serial: true
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: python
        additional_dependencies: ["clang-format==23.1.*"] # as in setup.cfg
        files: ^cuda_src/.*\.cuh$
