"""FP8 in the format that the device uses."""

from jaxspec.fp8.formats import Format, resolve
from jaxspec.fp8.quantization import convert, dequantize, quantize

__all__ = ["Format", "convert", "dequantize", "quantize", "resolve"]
