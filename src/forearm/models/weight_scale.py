"""The typical magnitude of a checkpoint's weights, read from its files without loading the model."""

from statistics import median

import safetensors

from forearm.models.model_files import WEIGHTS_PATTERN, ModelFiles

SAMPLED_ROW_COUNT = 16
UNQUANTIZED_DTYPES = ("F16", "BF16", "F32")


def read_weight_rms(model_files: ModelFiles) -> float | None:
    """Return the median root mean square of the layers' matrices, or None if all are quantized."""
    values = []
    for path in model_files.model_directory.glob(WEIGHTS_PATTERN):
        with safetensors.safe_open(path, framework="pt") as file:
            names = file.keys()
            values += [
                float(tensor[:SAMPLED_ROW_COUNT].float().square().mean().sqrt())
                for name in names
                if ".layers." in name and name.endswith(".weight")
                if len((tensor := file.get_slice(name)).get_shape()) == 2
                if tensor.get_dtype() in UNQUANTIZED_DTYPES
            ]
    return median(values) if values else None
