# From the project's folder:  conda env create -f environment.yml && conda activate workbench && workbench lab
name: workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - anywidget>=0.9.13
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - llvmlite=0.50
  - matplotlib-base>=3.9
  - ml_dtypes>=0.5.4,!=0.7.0
  - nbconvert-core>=7.16
  - numpy>=2.0
  - onnx>=1.22
  - onnxruntime>=1.26=*cpu*
  - pillow>=10.3
  - platformdirs>=4
  - psutil>=5.9
  - scipy>=1.13
  - threadpoolctl>=3.5
  - tqdm>=4.66
  - pip
  - pip:
      # Brings onnx-ir too: conda-forge's is older than the 1.2 that the workbench needs.
      - -e .
