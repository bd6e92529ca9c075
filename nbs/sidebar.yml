website:
  sidebar:
    contents:
      - index.ipynb
      - section: Tutorials
        contents:
          - tutorials/tour.ipynb
          - tutorials/leak.ipynb
          - tutorials/physics.ipynb
          - tutorials/stalls.ipynb
          - tutorials/causal.ipynb
          - tutorials/libraries.ipynb
      - migrating.ipynb
      - benchmarks.ipynb
      - section: Constructor
        contents:
          - construct/constructor.ipynb
          - section: How it works
            contents:
              - construct/dtypes.ipynb
              - construct/places.ipynb
              - construct/casts.ipynb
              - construct/arrays.ipynb
              - construct/packing.ipynb
              - construct/walking.ipynb
              - construct/columns.ipynb
              - construct/tables.ipynb
              - construct/readers.ipynb
      - section: Provenance
        contents:
          - provenance/functions.ipynb
          - provenance/scope.ipynb
          - provenance/subclass.ipynb
          - provenance/pyro_patch.ipynb
          - section: How it works
            contents:
              - provenance/labels.ipynb
              - provenance/history.ipynb
              - provenance/memory.ipynb
              - provenance/tags.ipynb
              - provenance/ops.ipynb
              - provenance/flow.ipynb
              - provenance/escapes.ipynb
              - provenance/watcher.ipynb
              - provenance/shortcut.ipynb
              - provenance/stored.ipynb
      - section: Constraints
        contents:
          - constraints/classes.ipynb
          - constraints/modules.ipynb
          - constraints/report.ipynb
          - constraints/cache.ipynb
          - constraints/loading.ipynb
          - section: How it works
            contents:
              - constraints/links.ipynb
              - constraints/checked.ipynb
              - constraints/interface.ipynb
              - constraints/supports.ipynb
      - section: Syncs
        contents:
          - syncs/scopes.ipynb
          - section: How it works
            contents:
              - syncs/residency.ipynb
              - syncs/moves.ipynb
              - syncs/rules.ipynb
              - syncs/listener.ipynb
              - syncs/exactness.ipynb
              - syncs/debug_mode.ipynb
      - section: Analysis
        contents:
          - analysis/graph.ipynb
          - analysis/positions.ipynb
          - section: How it works
            contents:
              - analysis/sandbox.ipynb
              - analysis/names.ipynb
              - analysis/gradients.ipynb
              - analysis/trace.ipynb
              - analysis/drawing.ipynb
              - analysis/findings.ipynb
              - analysis/changes.ipynb
              - analysis/experiment.ipynb
              - analysis/layers.ipynb
              - analysis/evidence.ipynb
      - contributing.ipynb
      - section: Foundations
        contents:
          - base/private.ipynb
          - base/frames.ipynb
          - base/nested.ipynb
          - base/tensors.ipynb
          - base/switches.ipynb
          - base/tables.ipynb
          - base/showdoc.ipynb
