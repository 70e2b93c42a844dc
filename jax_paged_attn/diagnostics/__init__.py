"""Checks of this device, and compilation for absent ones."""

from jax_paged_attn.diagnostics.report import CompileReport, KernelReport, compile_report

__all__ = ["CompileReport", "KernelReport", "compile_report"]
