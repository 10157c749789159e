"""The CUDA sources. This file lets setuptools ship the folder inside the package."""
