"""Checking a backend on this device, compiling for an absent chip, and plots."""

from jax_paged_attn.diagnostics.check import Finding, Skipped
from jax_paged_attn.diagnostics.check import check as check_backend
from jax_paged_attn.diagnostics.mask_plot import plot_mask
from jax_paged_attn.diagnostics.page_plot import plot_page_table
from jax_paged_attn.diagnostics.recording import RequestRecord, StepRecord, record_steps
from jax_paged_attn.diagnostics.report import CompileReport, KernelReport, compile_report
from jax_paged_attn.diagnostics.timeline_plot import plot_timeline

__all__ = [
    "CompileReport",
    "Finding",
    "KernelReport",
    "RequestRecord",
    "Skipped",
    "StepRecord",
    "check_backend",
    "compile_report",
    "plot_mask",
    "plot_page_table",
    "plot_timeline",
    "record_steps",
]
