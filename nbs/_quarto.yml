project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    toc-expand: true
    code-overflow: wrap

website:
  title: fasthugs
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 2
    contents:
      - href: index.md
        text: Overview
      - section: Adapt to a domain
        contents:
          - tutorials/adapt.ipynb
          - docs/corpora.md
          - docs/held-out.md
          - docs/learner.md
          - docs/watching.md
          - docs/lora.md
      - section: A new language
        contents:
          - tutorials/new_language.ipynb
          - docs/starts.md
          - docs/tokenizers.md
          - docs/from-scratch.md
      - section: Make it smaller
        contents:
          - docs/smaller.md
          - docs/ensembles-and-pruning.md
      - section: Check that it helped
        contents:
          - docs/evaluating.md
          - docs/probes.md
          - docs/classifiers.md
          - docs/tagging.md
          - docs/labelled-data.md
          - docs/results.md
      - section: Run at scale
        contents:
          - docs/planning.md
          - docs/runs.md
          - docs/devices.md
      - section: Extend it
        contents:
          - docs/masking.md
          - tutorials/mid_level.ipynb
          - tutorials/own_objective.ipynb
          - docs/hand-off.md
      - section: Reference
        contents:
          - docs/glossary.md
          - tutorials/questions.ipynb
          - docs/command-line.md
          - docs/run-mlm.md
          - docs/alternatives.md
          - docs/performance.md
          - docs/formats.md
          - CHANGELOG.md
          - docs/architecture.md
      # Listed one by one: Quarto resolves a glob anew for each page, which makes the build 15 times slower.
      - section: Modules
        contents:
          - section: text
            contents:
              [text/randomness.ipynb, text/sample.ipynb, text/split.ipynb, text/split_options.ipynb, text/writing.ipynb,
               text/reading/columns.ipynb, text/reading/conll.ipynb,
               text/reading/documents.ipynb, text/reading/files.ipynb, text/reading/formats.ipynb,
               text/reading/json_layouts.ipynb, text/reading/labels.ipynb, text/reading/nested.ipynb,
               text/reading/options.ipynb, text/reading/records.ipynb, text/reading/sentences.ipynb,
               text/reading/sources.ipynb, text/reading/tables.ipynb, text/reading/tags.ipynb,
               text/storage/cache.ipynb, text/storage/hub_datasets.ipynb, text/storage/report.ipynb,
               text/storage/store.ipynb, text/vocabulary/extend.ipynb,
               text/vocabulary/new_tokenizer.ipynb, text/vocabulary/ragged.ipynb,
               text/vocabulary/tokenizing.ipynb, text/vocabulary/trim.ipynb, text/vocabulary/vocab.ipynb,
               text/vocabulary/words.ipynb]
          - section: data
            contents:
              [data/corpus.ipynb, data/display.ipynb, data/factories.ipynb, data/labelled.ipynb, data/loader.ipynb,
               data/masking.ipynb, data/options.ipynb, data/order.ipynb, data/recipes.ipynb,
               data/tagged.ipynb, data/transforms.ipynb, data/windows.ipynb, data/word_rows.ipynb,
               data/workers.ipynb]
          - section: model
            contents:
              [model/attention.ipynb, model/description.ipynb, model/encoders.ipynb,
               model/export.ipynb, model/families.ipynb, model/fitting.ipynb, model/heads.ipynb,
               model/kernels.ipynb, model/loading.ipynb, model/presets.ipynb, model/stock.ipynb,
               model/targets.ipynb, model/wrapper.ipynb]
          - section: train
            contents:
              [train/callbacks.ipynb, train/metrics.ipynb, train/objective.ipynb, train/optimizer.ipynb,
               train/options.ipynb, train/order.ipynb, train/predictions.ipynb, train/pruning.ipynb,
               train/recipe.ipynb, train/schedule.ipynb, train/state.ipynb, train/stepping.ipynb]
          - section: devices
            contents:
              [devices/choice.ipynb, devices/data_parallel.ipynb, devices/hogwild.ipynb, devices/placement.ipynb,
               devices/ranks.ipynb, devices/xla.ipynb]
          - section: probes
            contents:
              [probes/base.ipynb, probes/chosen.ipynb, probes/cloze.ipynb, probes/likelihood.ipynb,
               probes/options.ipynb, probes/pairs.ipynb, probes/retrieval.ipynb]
          - section: runs
            contents:
              [runs/applying.ipynb, runs/checkpoints.ipynb, runs/config.ipynb, runs/folder.ipynb, runs/identity.ipynb,
               runs/resolving.ipynb, runs/run.ipynb, runs/seen.ipynb, runs/settings.ipynb,
               runs/snapshot.ipynb, runs/start.ipynb, runs/stopping.ipynb, runs/watching.ipynb,
               runs/planning/dry_run.ipynb, runs/planning/finding.ipynb, runs/planning/timing.ipynb,
               runs/planning/trial.ipynb, runs/reports/epochs.ipynb, runs/reports/log_files.ipynb,
               runs/reports/logs.ipynb, runs/reports/plots.ipynb, runs/reports/results.ipynb,
               runs/reports/trackers.ipynb,
               runs/reports/tracking.ipynb]
          - section: learner
            contents:
              [learner/building.ipynb, learner/checking.ipynb, learner/encoder.ipynb, learner/helpers.ipynb,
               learner/loop.ipynb, learner/lora.ipynb]
          - section: objectives
            contents:
              [objectives/classification.ipynb, objectives/classifier_model.ipynb, objectives/cooccurrence.ipynb,
               objectives/distilled.ipynb, objectives/interpretation.ipynb, objectives/masked.ipynb,
               objectives/masked_model.ipynb, objectives/tagger_model.ipynb, objectives/tagging.ipynb,
               objectives/top_losses.ipynb]
          - section: starts
            contents:
              [starts/grafting.ipynb, starts/matching.ipynb, starts/resizing.ipynb]
          - section: tasks
            contents:
              [tasks/choosing.ipynb, tasks/demo.ipynb, tasks/doctor.ipynb, tasks/evaluate.ipynb, tasks/probe.ipynb,
               tasks/runs.ipynb, tasks/saved.ipynb, tasks/scores.ipynb, tasks/seeds.ipynb,
               tasks/shrink.ipynb, tasks/transplant.ipynb, tasks/comparing/characters.ipynb,
               tasks/comparing/figures.ipynb, tasks/comparing/intervals.ipynb,
               tasks/comparing/table.ipynb]
          - section: cli
            contents:
              [cli/commands.ipynb, cli/flags.ipynb, cli/grammar.ipynb, cli/main.ipynb, cli/settings.ipynb,
               cli/training.ipynb]
          - section: shared
            contents:
              [adapters.ipynb, errors.ipynb, folders.ipynb, hub.ipynb, lm.ipynb, main.ipynb, migrate.ipynb,
               options.ipynb, portable.ipynb, progress.ipynb, quiet_imports.ipynb, rank.ipynb,
               signals.ipynb]
