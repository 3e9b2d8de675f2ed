"""The peak rates of known GPUs, as their makers' data sheets give them for dense matrices."""

import re

# TFLOPs per second in 16 bits, TF32 and fp32, by a pattern for the device's name. The first match counts.
_PEAK_TFLOPS = {
    r"GB200": (2500, 1250, 80),
    r"B200": (2250, 1100, 75),
    r"H[12]00 NVL": (835, 417, 60),
    r"H[18]00 PCIe": (756, 378, 51),
    r"G?H[128]00": (989, 495, 67),
    r"A[18]00": (312, 156, 19.5),
    r"A40": (150, 75, 37.4),
    r"A10": (125, 62.5, 31.2),
    r"L40S": (362, 183, 91.6),
    r"L40": (181, 90.5, 90.5),
    r"L4": (121, 60, 30.3),
    r"V100-PCIE": (112, 14, 14),
    r"V100": (125, 15.7, 15.7),
    r"T4": (65, 8.1, 8.1),
    r"MI3(00|25)X": (1307, 654, 163),
}


def data_sheet_flops(device_name: str, precision: str, *, allows_tf32: bool) -> float | None:
    """Return a GPU's peak FLOPs per second in a precision, or None for an unknown GPU or a slice of one.

    Args:
        device_name: What `torch.cuda.get_device_name` gives, such as "NVIDIA H100 80GB HBM3".
    """
    if "MIG" in device_name:
        return None
    for pattern, (in_16_bits, in_tf32, in_fp32) in _PEAK_TFLOPS.items():
        if re.search(rf"\b{pattern}\b", device_name):
            in_32_bits = in_tf32 if allows_tf32 else in_fp32
            return 1e12 * (in_32_bits if precision == "fp32" else in_16_bits)
    return None
