# conda env create -f environment.yml && conda activate fasthugs
name: fasthugs
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - -r requirements.lock
      - -e .
