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
      - section: Manual
        contents:
          - docs/few-labels.md
          - docs/text.md
          - docs/adapt.md
          - docs/new-language.md
          - docs/smaller.md
          - docs/classify-and-tag.md
          - docs/evaluating.md
          - docs/runs.md
          - docs/stages.md
          - docs/large-corpora.md
          - docs/devices.md
          - docs/extending.md
          - docs/hand-off.md
      - section: Tutorials
        contents:
          - tutorials/few_labels.ipynb
          - tutorials/adapt.ipynb
          - tutorials/new_language.ipynb
          - tutorials/mid_level.ipynb
          - tutorials/own_objective.ipynb
          - tutorials/questions.ipynb
      - section: Reference
        contents:
          - docs/command-line.md
          - docs/alternatives.md
          - docs/performance.md
          - docs/formats.md
          - docs/glossary.md
          - CHANGELOG.md
          - docs/architecture.md
      # Listed one by one: Quarto resolves a glob anew for each page, which makes the build 15 times slower.
      - section: Modules
        contents:
          - section: text
            contents:
              [text/options.ipynb, text/randomness.ipynb, text/sample.ipynb, text/split.ipynb, text/writing.ipynb,
               text/reading/columns.ipynb, text/reading/documents.ipynb, text/reading/files.ipynb,
               text/reading/formats.ipynb, text/reading/json_layouts.ipynb, text/reading/remote.ipynb,
               text/reading/sources.ipynb,
               text/reading/tables.ipynb, text/storage/cache.ipynb, text/storage/executors.ipynb,
               text/storage/near_copies.ipynb, text/storage/preparing.ipynb, text/storage/report.ipynb,
               text/storage/shard_tasks.ipynb, text/storage/shards.ipynb, text/storage/store.ipynb,
               text/vocabulary/editing.ipynb, text/vocabulary/encoding.ipynb,
               text/vocabulary/new_tokenizer.ipynb, text/vocabulary/tokenizing.ipynb,
               text/vocabulary/vocab.ipynb, text/vocabulary/word_cache.ipynb, text/vocabulary/words.ipynb]
          - section: data
            contents:
              [data/batching.ipynb, data/corpus.ipynb, data/dataloaders.ipynb, data/display.ipynb, data/loader.ipynb,
               data/masking.ipynb, data/options.ipynb, data/rows.ipynb, data/transforms.ipynb]
          - section: model
            contents:
              [model/context.ipynb,
               model/description.ipynb, model/export.ipynb, model/families.ipynb, model/fitting.ipynb, model/heads.ipynb,
               model/loading.ipynb, model/lora.ipynb, model/origin.ipynb, model/presets.ipynb, model/wrapper.ipynb,
               model/fast/attention.ipynb, model/fast/compiling.ipynb, model/fast/encoders.ipynb,
               model/fast/kernels.ipynb, model/fast/layouts.ipynb, model/fast/logits.ipynb, model/fast/replays.ipynb]
          - section: train
            contents:
              [train/checking.ipynb, train/learner.ipynb, train/loop.ipynb, train/metrics.ipynb, train/objective.ipynb,
               train/optimizer.ipynb, train/order.ipynb, train/pace.ipynb, train/placement.ipynb, train/precision.ipynb,
               train/pruning.ipynb, train/schedule.ipynb, train/state.ipynb, train/stepping.ipynb,
               train/stock_callbacks.ipynb]
          - section: devices
            contents:
              [devices/choice.ipynb, devices/data_parallel.ipynb, devices/hogwild.ipynb, devices/xla.ipynb]
          - section: probes
            contents:
              [probes/base.ipynb, probes/chosen.ipynb, probes/likelihood.ipynb, probes/options.ipynb,
               probes/retrieval.ipynb]
          - section: runs
            contents:
              [runs/branching.ipynb, runs/checkpoints.ipynb, runs/config.ipynb, runs/dry_run.ipynb, runs/folder.ipynb, runs/identity.ipynb,
               runs/length_and_signals.ipynb, runs/options.ipynb, runs/run.ipynb, runs/seen.ipynb, runs/sizing.ipynb,
               runs/stages.ipynb, runs/trial.ipynb,
               runs/validation.ipynb, runs/reports/logs.ipynb, runs/reports/records.ipynb, runs/reports/trackers.ipynb]
          - section: jobs
            contents:
              [jobs/fine_tuning.ipynb, jobs/learner.ipynb, jobs/load_pretrained.ipynb, jobs/classify/data.ipynb,
               jobs/classify/labels.ipynb, jobs/classify/learner.ipynb, jobs/classify/options.ipynb,
               jobs/mlm/choosing.ipynb, jobs/mlm/data.ipynb, jobs/mlm/learner.ipynb, jobs/mlm/objective.ipynb,
               jobs/tag/data.ipynb, jobs/tag/learner.ipynb, jobs/tag/options.ipynb, jobs/tag/reading.ipynb,
               jobs/tag/tags.ipynb]
          - section: evaluate
            contents:
              [evaluate/baselines.ipynb, evaluate/comparison.ipynb, evaluate/doctor.ipynb, evaluate/figures.ipynb,
               evaluate/folds.ipynb, evaluate/intervals.ipynb, evaluate/losses.ipynb, evaluate/pricing.ipynb,
               evaluate/probe.ipynb, evaluate/runs.ipynb, evaluate/seeds.ipynb, evaluate/self_training.ipynb,
               evaluate/table.ipynb, evaluate/trials.ipynb, evaluate/verdict.ipynb]
          - section: surgery
            contents:
              [surgery/grafting.ipynb, surgery/resizing.ipynb, surgery/shrink.ipynb, surgery/transplant.ipynb]
          - section: cli
            contents:
              [cli/commands.ipynb, cli/flags.ipynb, cli/main.ipynb, cli/settings.ipynb, cli/text.ipynb,
               cli/training.ipynb]
          - section: shared
            contents:
              [errors.ipynb, folders.ipynb, hub.ipynb, lm.ipynb, main.ipynb, migrate.ipynb, options.ipynb,
               quiet_imports.ipynb]
