# Every hook runs from the development environment, so none needs the network.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff (lint)
        entry: ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff (format)
        entry: ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: import-linter
        name: imports run downwards
        entry: lint-imports --no-cache
        language: system
        types: [python]
        pass_filenames: false
      - id: torch-internals
        name: only torch_internals.py imports torch's private names
        entry: 'torch\._C\b|(from|import) torch[\w.]*\._'
        language: pygrep
        files: ^zerocore/.*\.py$
        exclude: ^zerocore/torch_internals.py
      - id: device-names
        name: only accelerator/ knows CUDA
        entry: 'torch\.cuda|from torch import .*\bcuda\b|\.is_cuda\b|\.cuda\(|[=!]= *["'']cuda|["'']cuda["''] *([=!]=|in )'
        language: pygrep
        types: [python]
        exclude: ^(accelerator|tests/accelerator)/
